"""Reads a YAML file into plain data, and remembers the line of every value for error messages.

Every scalar but null stays text, and the schema converts it. So `1e-3` becomes a number where a number is wanted,
while `1.10` or `no` stays as it was typed where text is wanted. Cases come from strangers, so the size and the depth of
a file are limited, with its aliases expanded.
"""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from repro.utils.errors import BadInput

MAX_BYTES = 128 * 1024
MAX_DEPTH = 20
MAX_NODES = 10_000

Location = tuple[str | int, ...]
"""The keys and list indices that lead from the top of a file to a value."""

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_HINTS = {
    "\t": "; indent every line with spaces, not tabs",
    "```": "; remove the Markdown fence and the text around it",
}
_NULLS = {"", "~", "null", "Null", "NULL", "None"}


def canonical(key: str) -> str:
    """Return the standard spelling of a key: `--max-iters` and `max-iters` both become `max_iters`."""
    return key.removeprefix("--").replace("-", "_")


@dataclass(frozen=True)
class YamlFile:
    """A parsed YAML file whose top level is a mapping."""

    path: Path
    text: str
    data: dict[str, Any]
    lines: dict[Location, int]
    """The line of every key and list item, by its location in canonical keys."""

    def _existing(self, location: Location) -> Location:
        """Return a location without the parts that the file does not have, such as pydantic's union tags."""
        existing: Location = ()
        for part in location:
            if (longer := (*existing, canonical(part) if isinstance(part, str) else part)) in self.lines:
                existing = longer
        return existing

    def has(self, location: Location) -> bool:
        """Return whether the file states a value at a location."""
        return len(self._existing(location)) == len(location)

    def error(self, location: Location, message: str) -> BadInput:
        """Return an error at the line of a location, or of as much of it as the file has."""
        return BadInput(f"{self.path}:{self.lines.get(self._existing(location), 1)}: {message}")


def read_yaml_file(path: Path) -> YamlFile:
    """Read and parse a file. Whatever is wrong with it raises `BadInput`."""
    return parse_yaml_file(path, _as_meant(decode(read_bytes(path, MAX_BYTES), path, MAX_BYTES)))


def _as_meant(text: str) -> str:
    """Remove a Markdown fence that was pasted with the text, and turn an indentation of tabs into spaces.

    Every line keeps its number. If other lines are indented with spaces, a tab's width is unknown, and it stays.
    """
    text = re.sub(r"(?m)^(`{3,}|~{3,})[ \t]*(ya?ml)?[ \t]*$", "", text)
    if re.search(r"(?m)^ +[^\s#]", text):
        return text
    return re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), text)


def parse_yaml_file(path: Path, text: str) -> YamlFile:
    """Parse the text of a file. `path` is used only in messages."""
    try:
        return _Reader(path, text).read()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # The parser looks ahead, so it can reach its own limit first.
            raise BadInput(f"{path}:{line}: {_TOO_DEEP}") from None
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        source = "".join(text.split("\n")[line - 1 : line])
        hint = next((hint for sign, hint in _HINTS.items() if sign in source), "")
        raise BadInput(f"{path}:{line}: not valid YAML: {error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{path}:{line}: not valid YAML: {error.reason}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    """Read at most one byte more than the limit, which is enough for `decode` to refuse a larger file."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def decode(raw: bytes, path: Path | str, limit: int) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and normalise line endings and spaces."""
    if len(raw) > limit:
        raise BadInput(f"{path}: larger than the limit of {limit // 1024} KiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    # Text pasted from a web page has no-break spaces, which YAML does not accept as indentation.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


class _Reader(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """Composes a file's nodes with PyYAML, and then walks them to make plain data within the limits.

    This is `yaml.compose` with the Python composer on the C parser. The C composer can overflow the stack on a deeply
    nested file and forgets where an alias stands, and the Python parser refuses tabs that the C parser accepts.
    """

    def __init__(self, path: Path, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._path, self._text, self._depth, self._node_count = path, text, 0, 0
        self._lines: dict[Location, int] = {}

    def read(self) -> YamlFile:
        """Return the file's only document. Empty documents, as after a final `---`, are ignored."""
        documents = [node for node in iter(self.get_node, None) if node.tag != "null"] if self.check_node() else []
        data = self._to_data(documents[0], (), 1) if documents else None
        if len(documents) > 1:
            raise self._error(_line(documents[1]), "a second YAML document begins here; a file holds one")
        if not isinstance(data, dict):
            raise self._error(1, f"expected `key: value` lines, but the file {'has none' if data else 'is empty'}")
        return YamlFile(self._path, self._text, data, self._lines)

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Check the next node and compose it. PyYAML calls this recursively, with no `index` for a mapping's key."""
        event = self.peek_event()
        if isinstance(parent, yaml.MappingNode) and index is None and not isinstance(event, yaml.ScalarEvent):
            raise self._error(_line(event), "a key must be plain text")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
                raise self._error(_line(event), f"the alias *{event.anchor} has no finished anchor before it")
            alias = copy.copy(super().compose_node(parent, index))
            alias.start_mark = event.start_mark
            return alias
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._error(_line(event), f"YAML tags such as {event.tag} are not allowed")
        if self._depth == MAX_DEPTH:
            raise self._error(_line(event), _TOO_DEEP)
        self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again, and PyYAML would not.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Return the tag of a node that states none. Only unquoted nulls are told apart from other values."""
        return "null" if kind is yaml.ScalarNode and implicit[0] and value in _NULLS else ""

    def _to_data(self, node: Any, location: Location, line: int) -> Any:
        """Convert a node, and record the lines under it. `line` is the last line on the way to it."""
        # An anchor comes before its aliases, so while an alias is expanded the last line is that of the alias.
        line = max(line, _line(node))
        self._count(len(location), line)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == "null" else node.value
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {(*location, index): _line(child) for index, child in enumerate(node.value)}
            return [self._to_data(child, (*location, index), line) for index, child in enumerate(node.value)]
        entries = self._entries(node, len(location), line)
        self._lines |= {(*location, name): _line(key) for name, (key, _) in entries.items()}
        return {key.value: self._to_data(value, (*location, name), line) for name, (key, value) in entries.items()}

    def _entries(self, node: Any, depth: int, line: int) -> dict[str, tuple[Any, Any]]:
        """Return a mapping's key and value nodes by canonical key, followed by those that `<<` merges into it."""
        entries: dict[str, tuple[Any, Any]] = {}
        for key, value in node.value:
            self._count(depth, max(line, _line(key)))
            if earlier := entries.get(canonical(key.value)):
                raise self._error(_line(key), f"'{key.value}' is repeated; it is also on line {_line(earlier[0])}")
            entries[canonical(key.value)] = key, value
        if "<<" in entries:
            key, value = entries.pop("<<")
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise self._error(_line(key), "`<<` merges only mappings")
                self._count(depth + 1, line := max(line, _line(source)))
                merged = self._entries(source, depth + 1, line)
                entries |= {name: entry for name, entry in merged.items() if name not in entries}
        return entries

    def _count(self, depth: int, line: int) -> None:
        """Count one more key or value, which has `depth` levels above it, against the limits."""
        self._node_count += 1
        if depth >= MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        if self._node_count > MAX_NODES:
            raise self._error(line, f"more than the limit of {MAX_NODES} keys and values, with aliases expanded")

    def _error(self, line: int, message: str) -> BadInput:
        return BadInput(f"{self._path}:{line}: {message}")


def _line(node_or_event: Any) -> int:
    return int(node_or_event.start_mark.line) + 1
