"""Writes a case the way people do: one key on each line, with short mappings kept on a single line."""

import textwrap
from collections.abc import Iterable
from typing import Any

import yaml

_COMMENT_WIDTH = 118


class _CaseDumper(yaml.SafeDumper):
    """Writes a repeated value out again, where PyYAML would make an anchor and an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _CaseDumper, text: str) -> yaml.Node:
    """Write several lines as a block. Quote the text "None", which our reader would otherwise take for null."""
    style = "|" if "\n" in text else '"' if text == "None" else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_CaseDumper.add_representer(str, _represent_text)


def case_text(case: dict[str, Any], comments: Iterable[str] = ()) -> str:
    """Return the YAML of a case, below `comments`. Each is a paragraph, or a list item if it begins with a dash."""
    lines = []
    for comment in comments:
        lines += textwrap.wrap(comment, _COMMENT_WIDTH, subsequent_indent="  " if comment.startswith("- ") else "")
    body = yaml.dump(case, None, _CaseDumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=10**6)
    return "".join(f"# {line}\n" for line in lines) + body
