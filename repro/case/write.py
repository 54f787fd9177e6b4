"""Writes a case as people do: a key a line, and short mappings on one."""

import textwrap
from collections.abc import Iterable
from typing import Any

import yaml

_WIDTH = 118


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    """To our reader, a bare None is null."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if text == "None" else None)


_Dumper.add_representer(str, _text)


def case_text(case: dict[str, Any], comments: Iterable[str] = ()) -> str:
    """`comments` are paragraphs, and come first."""
    lines = (
        line
        for each in comments
        for line in textwrap.wrap(each, _WIDTH, subsequent_indent="  " * each.startswith("- "))
    )
    head = "".join(f"# {line}\n" for line in lines)
    return head + yaml.dump(
        case, None, _Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=10**6
    )
