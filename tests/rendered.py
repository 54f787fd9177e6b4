"""Renders reports and reads them as GitHub or a browser would."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from repro.report.formats import FORMATS
from repro.run.folder import judge_folder, with_details

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


ACTED_ON = re.compile(r"[@#$_*<\[~`\\&]|://|www\.|:\w+:|(?i:\bgh-\d)")
"""What Markdown or GitHub's own filters act on, unless it is set as code."""


def report(folder, name):
    return FORMATS[name].render_run(with_details(judge_folder(Path(folder))))


def inlines(text):
    return [token.children for token in GITHUB.parse(text) if token.type == "inline"]


def shown(text):
    return ["".join(token.content for token in children) for children in inlines(text)]


def drawn_texts(page):
    charts = [base64.b64decode(data) for data in re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)]
    return [[element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")] for svg in charts]
