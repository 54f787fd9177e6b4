"""Reads a YAML file into plain data that remembers its lines.

Scalars stay text, null apart, and the schema converts them. So `1e-3` is a number where a number is
wanted, and `1.10` or `no` stays as it was typed where text is.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from repro.utils.errors import BadInput

MAX_BYTES = 128 * 1024
MAX_DEPTH = 20
MAX_NODES = 10_000

Location = tuple[str | int, ...]

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_HINTS = {"\t": "; indent with spaces, not tabs", "```": "; remove the Markdown fence"}
_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def canonical(key: str) -> str:
    """`--max-iters`, `max-iters` and `max_iters` are one key."""
    return key.removeprefix("--").replace("-", "_")


class _Mapping(dict[str, Any]):
    lines: dict[str | int, int]


class _Sequence(list[Any]):
    lines: dict[str | int, int]


@dataclass(frozen=True)
class YamlFile:
    path: Path
    text: str
    data: dict[str, Any]

    def _lines(self, location: Location) -> list[int]:
        """The line of each part of `location` that the file has."""
        node: Any = self.data
        lines = []
        for part in location:
            key = part
            if isinstance(node, _Mapping) and part not in node:
                key = next((key for key in node if canonical(key) == part), part)
            if isinstance(node, _Mapping | _Sequence) and key in node.lines:
                lines.append(node.lines[key])
                node = node[key]  # type: ignore[index]
        return lines

    def has(self, location: Location) -> bool:
        return len(self._lines(location)) == len(location)

    def error(self, location: Location, message: str) -> BadInput:
        """An error at the line of `location`, or of as much of it as the file has."""
        return BadInput(f"{self.path}:{[1, *self._lines(location)][-1]}: {message}")


def read_yaml_file(path: Path) -> YamlFile:
    return parse_yaml_file(path, decode(read_bytes(path, MAX_BYTES), path, MAX_BYTES))


def parse_yaml_file(path: Path, text: str) -> YamlFile:
    try:
        data = _Builder(path, yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # The parser looks ahead, and met its own limit before ours.
            raise BadInput(f"{path}:{line}: {_TOO_DEEP}") from None
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        source = "".join(text.split("\n")[line - 1 : line])
        hint = next((hint for sign, hint in _HINTS.items() if sign in source), "")
        raise BadInput(f"{path}:{line}: not valid YAML: {error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{path}:{line}: not valid YAML: {error.reason}") from None
    if not isinstance(data, dict):
        raise BadInput(f"{path}:1: expected `key: value` lines, but the file {'has none' if data else 'is empty'}")
    return YamlFile(path, text, data)


def read_bytes(path: Path, limit: int) -> bytes:
    """No more than shows that the file is past the limit."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def decode(raw: bytes, path: Path | str, limit: int) -> str:
    if len(raw) > limit:
        raise BadInput(f"{path}: larger than the limit of {limit // 1024} KiB")
    encoding = next((name for marks, name in _MARKS if raw.startswith(marks)), "utf-8-sig")
    if encoding == "utf-8-sig" and 0 in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    # Text pasted from a web page has no-break spaces, which YAML does not take for indentation.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


class _Builder:
    """Builds data from parser events, and stops at the first event past a limit."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path, self.events = path, events
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, nodes, height
        self.nodes = 0
        self.deepest = 0

    def document(self) -> Any:
        data = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 1)
                if data is not None and value is not None:
                    raise self._error(event, "a second YAML document begins here; a file holds one")
                data = value if data is None else data
        return data

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"the alias *{event.anchor} has no finished anchor before it")
            value, nodes, height = self.anchors[event.anchor]
            self._spend(event, nodes, depth + height)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._error(event, f"YAML tags such as {event.tag} are not allowed")
        nodes_before, deepest_outside, self.deepest = self.nodes, self.deepest, 0
        self._spend(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(depth)
        else:
            value = self._mapping(depth)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.nodes - nodes_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_outside)
        return value

    def _sequence(self, depth: int) -> _Sequence:
        items = _Sequence()
        items.lines = {}
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.lines[len(items)] = event.start_mark.line + 1
            items.append(self._node(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> _Mapping:
        mapping = _Mapping()
        mapping.lines = {}
        seen: dict[str, int] = {}
        merged: list[Any] = []
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text")
            self._spend(event, 1, depth)
            key = event.value
            if canonical(key) in seen:
                raise self._error(event, f"'{key}' is repeated; it is also on line {seen[canonical(key)]}")
            seen[canonical(key)] = line
            value = self._node(next(self.events), depth + 1)
            if key != "<<":
                mapping[key], mapping.lines[key] = value, line
                continue
            merged = value if isinstance(value, list) else [value]
            if not all(isinstance(each, _Mapping) for each in merged):
                raise self._error(event, "`<<` merges only mappings")
        for source in merged:
            for key, value in source.items():
                if canonical(key) not in seen:
                    mapping[key] = value
                    mapping.lines[key] = seen[canonical(key)] = source.lines[key]
        return mapping

    def _spend(self, event: Any, nodes: int, depth: int) -> None:
        self.nodes += nodes
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, _TOO_DEEP)
        if self.nodes > MAX_NODES:
            raise self._error(event, f"more than the limit of {MAX_NODES} keys and values, with aliases expanded")

    def _error(self, event: Any, message: str) -> BadInput:
        return BadInput(f"{self.path}:{event.start_mark.line + 1}: {message}")
