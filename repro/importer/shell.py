"""Reads shell statements into the commands that they would run. Variables and loops are expanded; nothing is run."""

import re
import shlex
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from repro.importer.lines import LONGEST, Line
from repro.importer.questions import Questions
from repro.importer.statements import LAUNCHER

_DEEPEST = 40
_WORK = 2_000_000
"""In characters that expansion may yield or visit: nested variables and loops grow exponentially."""
_PLACEHOLDER = re.compile(r"<([A-Za-z][\w -]{0,40}\w)>")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^}]*))?\}")


@dataclass(frozen=True)
class Command:
    words: list[str]
    """What cannot be expanded keeps its `$`."""
    env: dict[str, str]
    at: Line


class _TooMuch(Exception):
    pass


def commands_in(statements: list[Line], questions: Questions) -> list[Command]:
    shell = _Shell(questions)
    try:
        for line in statements:
            shell.at = line
            shell.read(_PLACEHOLDER.sub(lambda found: "$" + re.sub(r"\W", "_", found[1]), line.text), [], 0)
        for name, (text, line) in list(shell.stored.items()):
            shell.at = line
            if name not in shell.used:  # A job script that keeps its command in a variable for another to run.
                shell.read(text, [], 0)
    except _TooMuch:
        questions.ask("the commands nest or expand too far, and were not read from here on", shell.at.number)
    return shell.commands


class _Shell:
    def __init__(self, questions: Questions) -> None:
        self._parser, self._questions = Parser(Language(tree_sitter_bash.language())), questions
        self._variables: dict[str, str] = {}
        self._exported: dict[str, None] = {}
        self._work = 0
        self.at = Line(0, "", False)
        self.commands: list[Command] = []
        self.stored: dict[str, tuple[str, Line]] = {}
        self.used: set[str] = set()

    def read(self, text: str, outer: list[str], depth: int) -> None:
        """`outer` has the words of the command that `text` is an argument of."""
        self._spend(len(text), depth)
        root = self._parser.parse(f"{text}\n".encode()).root_node
        if root.has_error and "benchmark_litgpt" in text:
            self._questions.ask("this command is not valid shell; check that the draft has all of it", self.at.number)
        self._visit(root, outer, [], depth)

    def _spend(self, work: int, depth: int = 0) -> None:
        self._work += work + 1
        if self._work > _WORK or depth > _DEEPEST:
            raise _TooMuch

    def _visit(self, node: Node, outer: list[str], trailing: list[Node], depth: int) -> None:
        """`trailing` are arguments that stand after a redirection."""
        self._spend(1, depth)
        children = node.named_children
        if node.type == "command":
            self._command([*children, *trailing], outer, depth)
        elif node.type == "variable_assignment":
            name, value = self._assignment(node)
            self._variables[name] = value
            if LAUNCHER.search(value):
                self.stored[name] = value, self.at
        elif node.type == "unset_command":
            for each in children:
                self._variables.pop(_text(each), None)
        elif node.type == "for_statement":
            self._loop(node, outer, depth)
        else:
            if node.type == "declaration_command" and _text(node).startswith("export"):
                self._exported |= dict.fromkeys(_text(each).partition("=")[0] for each in children)
            redirects = [each for each in children if each.type == "file_redirect"]
            trailing = [
                word for each in redirects for word in each.children_by_field_name("destination")[1:]
            ] + trailing
            bodies = [each for each in children if each.type != "file_redirect"]
            for each in bodies:
                self._visit(each, outer, trailing if each is bodies[-1] else [], depth + 1)

    def _loop(self, node: Node, outer: list[str], depth: int) -> None:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        if variable and body:
            for value in [word for each in node.children_by_field_name("value") for word in self._words(each)]:
                self._variables[_text(variable)] = value
                self._visit(body, outer, [], depth + 1)

    def _command(self, nodes: list[Node], outer: list[str], depth: int) -> None:
        words = list(outer)
        for node in nodes:
            if node.type == "variable_assignment":
                words.append("=".join(self._assignment(node)))
            elif not node.type.endswith("redirect") and node.type != "comment":
                words += self._words(node)
        self._spend(len(words) + len(self._exported))
        for index, word in enumerate(words[len(outer) :], len(outer)):
            if " " in word and "benchmark_litgpt" in word and LAUNCHER.search(word):  # As in `bash -c`.
                self.read(word.removeprefix("--wrap="), words[:index], depth + _DEEPEST // 4)
                return
        env = {name: self._variables[name] for name in self._exported if name in self._variables}
        self.commands.append(Command(words, env, self.at))

    def _assignment(self, node: Node) -> tuple[str, str]:
        name, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        before = self._variables.get(_text(name), "") if any(each.type == "+=" for each in node.children) else ""
        return _text(name), (before + self._value(value, 0))[:LONGEST] if value else ""

    def _words(self, node: Node) -> list[str]:
        value, text = self._value(node, 0), _text(node)
        if not (text.startswith("$") or "[@]" in text):
            return [value]
        try:
            return shlex.split(value)
        except ValueError:
            return value.split()

    def _value(self, node: Node, depth: int) -> str:
        text = _text(node)
        if node.type == "raw_string":
            value = text[1:-1]
        elif node.type == "string":
            value = _VARIABLE.sub(self._expanded, re.sub(r'\\(["\\$])', r"\1", text[1:-1]))
        elif node.type in ("concatenation", "command_name", "array"):
            value = (" " * (node.type == "array")).join(self._value(each, depth + 1) for each in node.children)
            value = value[2:-2] if node.type == "array" else value
        else:
            value = _VARIABLE.sub(self._expanded, re.sub(r"\\(.)", r"\1", text))
        self._spend(len(value), depth)
        return value

    def _expanded(self, found: re.Match[str]) -> str:
        name = found[1] or found[2]
        self.used.add(name)
        value = self._variables.get(name) or (
            found[0] if found[3] is None and name not in self._variables else found[3]
        )
        self._spend(len(value or ""))
        return value or ""


def _text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""
