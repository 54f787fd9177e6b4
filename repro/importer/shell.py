"""Finds the shell commands in a report, and expands their variables and loops without running anything.

The first half picks shell statements out of prose, prompts and program output, and joins their continuation lines.
The second half parses those statements as bash, and lists the commands that they would run.
"""

import re
import shlex
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from repro.importer.questions import Questions
from repro.importer.report import MAX_LINE_LENGTH, Line

LAUNCH_PROGRAM = re.compile(
    r"(?<![\w.-])(?:torchrun|srun|sbatch|mpirun|mpiexec|docker|accelerate launch|python[\d.]{0,5})(?=\s|$)"
    r"|benchmark_litgpt\.py(?=\s+[-\\])"
)
"""Matches the name of a program with which a training command can begin."""
_PROMPT = re.compile(
    r"\s*(?:(?:\(\S{1,40}\) ?)?(?:\[[^\]]{1,200}\][$#]|[^\s=]{1,200}[$#%]|[$%>\u276f])\s+|[!$](?=[a-z]{4}))?"
)
_SHELL_SYNTAX = re.compile(
    r"(?:export\s+)?[A-Za-z_]\w{0,63}=|export\s|unset\s|cd \S+ ?(?:&&|;)|for \w+ in (?!.*:\s*$)|\"?\$\{?\w"
)
"""Matches the start of a statement that can only be shell, whichever program it runs."""
_ASSIGNMENT = re.compile(r"(?<![^\s\"'])[A-Z_][A-Z0-9_]{0,63}=")
_QUOTING = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<!\S)#[^\n]*|(["'])""", re.DOTALL)
"""Matches an escape, a closed string or a comment. Group 1 matches a quote that is never closed."""
_TRAILING_BACKSLASH = re.compile(r"\\{1,2}(?:\s+#.*)?$")
_PLACEHOLDER = re.compile(r"<([A-Za-z][\w -]{0,40}\w)>")
"""Matches text such as `<number of layers>`, which bash would take for two redirections."""
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\]|:?[-=]([^}]*))?\}")
"""Matches `$NAME` (group 1) or `${NAME}` (group 2), which may have a default (group 3)."""

_MAX_CONTINUATION_LINES = 100
_MAX_DEPTH = 40
_MAX_WORK = 2_000_000
"""The number of characters that expansion may visit or produce. Nested variables and loops grow exponentially."""


@dataclass(frozen=True)
class ShellCommand:
    """One command that a report's shell statements would run."""

    words: list[str]
    """Its words after expansion. A variable that the report never sets keeps its `$`."""
    env: dict[str, str]
    """The variables that earlier statements exported."""
    line: Line


def find_commands(lines: list[Line], questions: Questions, root_prompts: bool = False) -> list[ShellCommand]:
    """Return the commands in the lines. With `root_prompts`, a leading `#` is read as a prompt, not as a comment."""
    expander = _Expander(questions)
    try:
        for statement in _statements(lines, root_prompts):
            expander.line = statement
            expander.read(_PLACEHOLDER.sub(lambda match: "$" + re.sub(r"\W", "_", match[1]), statement.text), [], 0)
        # A job script may keep its command in a variable, for another script to run.
        for name, (text, line) in list(expander.commands_in_variables.items()):
            expander.line = line
            if name not in expander.expanded_names:
                expander.read(text, [], 0)
    except _ExpansionLimitError:
        questions.ask("the commands nest or expand too far, and were not read from here on", expander.line.number)
    return expander.commands


def _statements(lines: list[Line], root_prompts: bool) -> Iterator[Line]:
    """Yield each shell statement, with its continuation lines joined to it."""
    pending = deque(fragment for line in lines for fragment in _fragments(line))
    while pending:
        line = pending.popleft()
        text = line.text.strip()
        if root_prompts:
            text = text.removeprefix("# ")
        if not text.startswith("#") and (start := _statement_start(text)) is not None:
            yield replace(line, text=_join_continuations(text[start:], line.block, pending))


def _fragments(line: Line) -> list[Line]:
    """Split a line of prose, so that its code spans and table cells stand apart from the words around them."""
    texts = [line.text] if line.is_code else re.split(r"`+|\t(?!\s*-)", line.text)
    block = line.block if len(texts) == 1 else None
    return [replace(line, text=text, block=block) for text in texts if text.strip()]


def _statement_start(text: str) -> int | None:
    """Return the offset at which a statement begins, after any prompt or prose, or None if the text has none."""
    prompt = _PROMPT.match(text)
    after_prompt = prompt.end() if prompt else 0
    if _SHELL_SYNTAX.match(text, after_prompt):
        return after_prompt
    program = LAUNCH_PROGRAM.search(text, after_prompt)
    if program is None:
        return None
    return (_ASSIGNMENT.search(text, after_prompt, program.start()) or program).start()


def _join_continuations(text: str, block: int | None, pending: deque[Line]) -> str:
    """Return the whole statement that begins with `text`, and take the lines that continue it out of `pending`."""
    for _ in range(_MAX_CONTINUATION_LINES):
        following = pending[0].text.strip().removeprefix("> ") if pending else ""
        open_quote = next((match.start() for match in _QUOTING.finditer(text) if match[1]), None)
        if open_quote is not None and text[open_quote - 1] not in " =\n":
            return text[:open_quote]  # It is an apostrophe, or it ends a quotation in the prose.
        if not pending or len(text) + len(following) > MAX_LINE_LENGTH:
            break
        head, newline, last = text.rpartition("\n")
        flag_follows = block is not None and pending[0].block == block and re.match(r"(# ?)?--[a-z]", following)
        if flag_follows and following.startswith("#"):
            pass  # That flag is commented out, but more may follow it.
        elif backslash := _TRAILING_BACKSLASH.search(last):
            text = f"{head}{newline}{last[: backslash.start()]} {following}"
        elif flag_follows:  # The backslashes were lost in pasting.
            text = f"{head}{newline}{last.partition(' #')[0]} {following}"
        elif open_quote is not None or _has_open_loop_or_array(text):
            text += f"\n{following}"
        else:
            break
        pending.popleft()
    return text.removesuffix("\\")


def _has_open_loop_or_array(text: str) -> bool:
    lacks_done = len(re.findall(r"\bfor \w+ in ", text)) > len(re.findall(r"\bdone\b", text))
    # A sentence can begin with "for x in" too. A real loop has its `do` by the second line.
    is_loop = text.startswith("for ") and (" do" in text.replace("\n", " ") or "\n" not in text)
    return (is_loop and lacks_done) or text.count("=(") > text.count(")")


class _ExpansionLimitError(Exception):
    """The statements nest more deeply, or expand to more text, than the importer will read."""


class _Expander:
    """Walks the syntax trees of statements, tracks their variables, and collects their commands.

    Conditions are not evaluated, so every branch is visited in order.
    """

    def __init__(self, questions: Questions) -> None:
        self._parser = Parser(Language(tree_sitter_bash.language()))
        self._questions = questions
        self._variables: dict[str, str] = {}
        self._exported: dict[str, None] = {}  # This is a set that keeps its order.
        self._work = 0
        self.line = Line(0, "", is_code=False)
        self.commands: list[ShellCommand] = []
        self.commands_in_variables: dict[str, tuple[str, Line]] = {}
        self.expanded_names: set[str] = set()

    def read(self, text: str, outer_words: list[str], depth: int) -> None:
        """Collect the commands of a statement. If it is an argument of a command, `outer_words` come before it."""
        self._spend(len(text), depth)
        root = self._parser.parse(f"{text}\n".encode()).root_node
        if root.has_error and "benchmark_litgpt" in text:
            self._questions.ask("this command is not valid shell; check that the draft has all of it", self.line.number)
        self._visit(root, outer_words, [], depth)

    def _spend(self, work: int, depth: int = 0) -> None:
        """Count work against the limits, and stop the expansion if one is exceeded."""
        self._work += work + 1
        if self._work > _MAX_WORK or depth > _MAX_DEPTH:
            raise _ExpansionLimitError

    def _visit(self, node: Node, outer_words: list[str], trailing: list[Node], depth: int) -> None:
        """Visit a node. `trailing` holds arguments that stand after a redirection, which the parser files there."""
        self._spend(1, depth)
        children = node.named_children
        if node.type == "command":
            self._add_command([*children, *trailing], outer_words, depth)
        elif node.type == "variable_assignment":
            name, value = self._assignment(node)
            self._variables[name] = value
            if LAUNCH_PROGRAM.search(value):
                self.commands_in_variables[name] = value, self.line
        elif node.type == "unset_command":
            for child in children:
                self._variables.pop(_source(child), None)
        elif node.type == "for_statement":
            self._unroll_loop(node, outer_words, depth)
        else:
            if node.type == "declaration_command" and _source(node).startswith("export"):
                self._exported |= dict.fromkeys(_source(child).partition("=")[0] for child in children)
            redirects = [child for child in children if child.type == "file_redirect"]
            arguments = [word for redirect in redirects for word in redirect.children_by_field_name("destination")[1:]]
            bodies = [child for child in children if child.type != "file_redirect"]
            for body in bodies:
                self._visit(body, outer_words, arguments + trailing if body is bodies[-1] else [], depth + 1)

    def _unroll_loop(self, loop: Node, outer_words: list[str], depth: int) -> None:
        variable, body = loop.child_by_field_name("variable"), loop.child_by_field_name("body")
        if variable and body:
            for value in [word for node in loop.children_by_field_name("value") for word in self._words(node)]:
                self._variables[_source(variable)] = value
                self._visit(body, outer_words, [], depth + 1)

    def _add_command(self, nodes: list[Node], outer_words: list[str], depth: int) -> None:
        """Collect a command. If one of its arguments is itself a command, as with `bash -c`, read that instead."""
        words = list(outer_words)
        for node in nodes:
            if node.type == "variable_assignment":
                words.append("=".join(self._assignment(node)))
            elif not node.type.endswith("redirect") and node.type != "comment":
                words += self._words(node)
        self._spend(len(words) + len(self._exported))
        for index, word in enumerate(words[len(outer_words) :], len(outer_words)):
            if " " in word and "benchmark_litgpt" in word and LAUNCH_PROGRAM.search(word):
                self.read(word.removeprefix("--wrap="), words[:index], depth + _MAX_DEPTH // 4)
                return
        env = {name: self._variables[name] for name in self._exported if name in self._variables}
        self.commands.append(ShellCommand(words, env, self.line))

    def _assignment(self, node: Node) -> tuple[str, str]:
        """Return the name of the variable that a node assigns, and its new value."""
        name, value = _source(node.child_by_field_name("name")), node.child_by_field_name("value")
        appends = any(child.type == "+=" for child in node.children)
        prefix = self._variables.get(name, "") if appends else ""
        return name, (prefix + self._value(value, 0))[:MAX_LINE_LENGTH] if value else ""

    def _words(self, node: Node) -> list[str]:
        """Return the words that a node expands to. Only an unquoted variable or an array gives more than one."""
        value, source = self._value(node, 0), _source(node)
        if not (source.startswith("$") or "[@]" in source):
            return [value]
        try:
            return shlex.split(value)
        except ValueError:
            return value.split()

    def _value(self, node: Node, depth: int) -> str:
        """Return the text of a node with its quotes removed and its variables expanded."""
        source = _source(node)
        if node.type == "raw_string":
            value = source[1:-1]
        elif node.type == "string":
            value = _VARIABLE.sub(self._expand_variable, re.sub(r'\\(["\\$])', r"\1", source[1:-1]))
        elif node.type == "array":  # The slice drops the parentheses, and the space beside each.
            value = " ".join(self._value(child, depth + 1) for child in node.children)[2:-2]
        elif node.type in ("concatenation", "command_name"):
            value = "".join(self._value(child, depth + 1) for child in node.children)
        else:
            value = _VARIABLE.sub(self._expand_variable, re.sub(r"\\(.)", r"\1", source))
        self._spend(len(value), depth)
        return value

    def _expand_variable(self, match: re.Match[str]) -> str:
        """Return a variable's value, or else its default. One that has neither stays as it was written."""
        name, default = match[1] or match[2], match[3]
        self.expanded_names.add(name)
        value = self._variables.get(name, match[0]) if default is None else self._variables.get(name) or default
        self._spend(len(value))
        return value


def _source(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""
