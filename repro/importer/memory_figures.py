"""Reads the peak memory that a report gives, and matches each figure to a run.

Figures come from tables and from the benchmark's own `Memory used` line. A table often describes more runs than the
report has commands for, so its labels are read as changes to the nearest command. A figure whose labels are not fully
understood is left out, because a claim about the wrong run would be worse than no claim.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from repro.case.resolve_flags import THUNDERFX_DEFAULT
from repro.importer.flag_review import FlagFixer
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.runs import Run, matching_flags, parse_flags

PeakMemories = list[tuple[Run, str]]
"""Runs with the peak memory that the report gives for each, such as `40.5 GB` or `OOM`."""

_MAX_FIGURES = 64
_MAX_COLUMNS = 30
_MAX_CAPTION_LINES = 4

_TABLE_RULE = re.compile(r"[\s|+:=-]+")
_FIGURE = re.compile(r"~?(\d{1,3},\d{3}\.\d{1,6}|\d{1,6}(?:[.,]\d{1,6})?) ?([GM]i?B)?|(OOM)", re.IGNORECASE)
"""Matches a table cell that has a number (group 1) and perhaps a unit (group 2), or that says OOM (group 3)."""
_NO_FIGURE = re.compile(r"#?n/?a|-+|\?|none|", re.IGNORECASE)
_UNIT = re.compile(r"\b[GM]i?B\b")
_MEMORY = re.compile(r"mem|vram|\b[GM]i?B\b", re.IGNORECASE)
_OTHER_METRIC = re.compile(
    r"diff|delta|ratio|%|time|\bms\b|/s|through|token|flop|loss|speed|reserved|latency", re.IGNORECASE
)
_FLAG_COLUMNS = {"block_size": r"seq|block.size|context", "micro_batch_size": r"micro|mbs|batch", "n_layers": r"layers"}
_TOPOLOGY_COLUMN = re.compile(r"#? ?(nodes|gpus|ranks|world.size)", re.IGNORECASE)
_MEMORY_USED = re.compile(r"Memory used: (\d{1,4}(?:\.\d{1,6})?) GB")

_COMPILERS = {"thunder": r"thunder", "inductor": r"inductor|torch[ ._-]?compile", "eager": r"eager"}
_COMPILE_FLAG = re.compile(
    r"(?:(?:thunder|dynamo|jit|inductor|cat|cudnn)[_+-]){1,6}(?:thunder|dynamo|jit|inductor|cat|cudnn)"
)
_THUNDER_FSDP = re.compile(r"thunder(?:'s| |\.|_|distributed){1,4}fsdp(?![12])")
_WORD = re.compile(r"[\w.-]{0,80}\w")
_UNDERSTOOD_WORD = re.compile(
    r"(?:(?:thunder|fx|dynamo|jit|inductor|cat|cudnn|torch|py|compile|eager|mode|distributed|fsdp|v?[123]|ddp|hybrid|zero"
    r"|s|peak|max|gpu|mem|ory|vram|used|usage|allocated|in|[gm]i?b)[._-]?){1,10}"
)
"""Matches the words that a label may have. Any other word could describe a run that no command does."""
_SEQUENCE_LENGTH = re.compile(
    r"(?:seq\w{0,8}(?:[ _]len\w{0,3})?|block[ _]size|context(?: length)?)\W{1,4}(?:of |is )?(\d{2,6})\b"
)


@dataclass(frozen=True)
class MemoryFigure:
    """One peak memory in a report, with the text around it that says which run it belongs to."""

    size: str
    """The number with its unit, or `OOM`."""
    labels: list[str]
    """The title of its column, and then the words in its row. The output of a command has no labels."""
    flag_texts: dict[str, str]
    """The cells of its row that stand in a column named after a flag."""
    caption: str
    """The prose that comes just before the table or the output."""
    line: int


def find_figures(lines: list[Line], is_about_memory: bool, questions: Questions) -> Iterator[MemoryFigure]:
    """Yield the memory figures in the lines.

    In a report that `is_about_memory`, a number in a table counts as memory unless its labels say otherwise.
    """
    rows: list[tuple[int, list[str]]] = []
    lines_before: list[Line] = []
    last_prose = Line(0, "", is_code=False)
    for line in [*lines, Line(0, "end", is_code=False)]:  # The added line ends a table that ends the report.
        if _TABLE_RULE.fullmatch(line.text):
            continue
        cells = _split_cells(line.text)
        is_row = 2 <= len(cells) <= _MAX_COLUMNS
        if rows and not (is_row and line.number - rows[-1][0] <= 2 and _has_figures(cells)):
            yield from _figures_in_table(rows, _caption(lines_before), is_about_memory, questions)
            if len(rows) > 1:  # A single row was no table, so the caption is still to be used.
                lines_before = []
            rows = []
        if is_row:
            rows.append((line.number, cells))
        else:
            lines_before = [*lines_before, line][-_MAX_CAPTION_LINES:]
        if (used := _MEMORY_USED.search(line.text)) and float(used[1]):
            heading = last_prose.text if line.number - last_prose.number <= 3 else ""
            yield MemoryFigure(f"{used[1]} GB", [], {}, f"{line.text[: used.start()]} {heading}", line.number)
        if not line.is_code:
            last_prose = line


def _split_cells(text: str) -> list[str]:
    """Split a line at tabs, or else at pipes, or else at runs of spaces."""
    if "\t" in text:
        cells = text.split("\t")
    else:
        cells = text.strip().strip("|").split("|") if "|" in text else re.split(r"  +", text.strip())
    return [cell.strip(" *`")[:100] for cell in cells]


def _has_figures(cells: list[str]) -> bool:
    return any(_FIGURE.fullmatch(cell) or (cell and _NO_FIGURE.fullmatch(cell)) for cell in cells)


def _caption(lines_before: list[Line]) -> str:
    """Return the text of the last paragraph among the lines before a table."""
    numbered = enumerate(lines_before, 1 - len(lines_before))
    paragraph = [line for offset, line in numbered if line.number == lines_before[-1].number + offset]
    return " ".join(line.text[-500:] for line in paragraph if not line.is_code)


def _figures_in_table(
    rows: list[tuple[int, list[str]]], caption: str, is_about_memory: bool, questions: Questions
) -> Iterator[MemoryFigure]:
    """Yield the memory figures of a table, whose rows are given as line numbers with cells, the header first."""
    header_line, header = rows[0]
    caption_means_memory = _MEMORY.search(caption) or (is_about_memory and not _OTHER_METRIC.search(caption))
    for line, cells in rows[1:]:
        titles = ["", *header] if len(cells) == len(header) + 1 else header  # An empty corner is lost in pasting.
        corner, columns = titles[0], list(zip(titles, cells, strict=False))
        flag_texts = {flag: cell for title, cell in columns if cell and (flag := _flag_of_column(title))}
        columns = [(title, cell) for title, cell in columns if not _flag_of_column(title)]
        row_labels = [cell for _, cell in columns if not (_FIGURE.fullmatch(cell) or _NO_FIGURE.fullmatch(cell))]
        row_labels += [f"{title} {cell}" for title, cell in columns if _TOPOLOGY_COLUMN.fullmatch(title)]
        for title, cell in columns:
            figure, label = _FIGURE.fullmatch(cell), " ".join([title, *row_labels])
            if not figure or _TOPOLOGY_COLUMN.fullmatch(title) or _OTHER_METRIC.search(label):
                continue
            number, unit, oom = figure.groups()
            is_labelled_memory = unit or oom or _MEMORY.search(f"{label} {corner}")
            if not (is_labelled_memory or (caption_means_memory and not _OTHER_METRIC.search(corner))):
                continue
            unit = unit or next(iter(_UNIT.findall(f"{label} {corner} {caption}")), None)
            if size := "OOM" if oom else _size_with_unit(number, unit or "GB"):
                if not (oom or unit):
                    questions.ask("are the table's figures in GB, as the benchmark prints them?", header_line)
                yield MemoryFigure(size, [title, *row_labels], flag_texts, caption, line)


def _size_with_unit(number: str, unit: str) -> str | None:
    """Return a size as a case writes it, or None if it is next to zero.

    A comma is a decimal point, as in 40,5 GB, except that it separates thousands in 61,440 MB and in 1,024.5 GB.
    """
    if "." in number or unit[0] in "Mm":
        number = re.sub(r",(?=\d{3}\b)", "", number)
    number = number.replace(",", ".")
    return f"{number} {unit}" if float(number) >= 0.001 else None


def _flag_of_column(title: str) -> str | None:
    """Return the flag whose values a column holds, if any. A column of compilers is read as labels instead."""
    name = title.lower().replace(" ", "_")
    if matching_flags(name) == [name.lstrip("-")] and name != "compile":
        return name.lstrip("-")
    if _MEMORY.search(title) or _OTHER_METRIC.search(title):
        return None
    return next((flag for flag, pattern in _FLAG_COLUMNS.items() if re.search(pattern, name)), None)


@dataclass(frozen=True)
class FigureMatcher:
    """Decides which run each memory figure belongs to."""

    commands: list[Run]
    """The runs for which the report has a command."""
    model_names: dict[str, str]
    """The names of LitGPT's models, by their lower-case spellings."""
    fixer: FlagFixer
    questions: Questions

    def match(self, figures: Iterator[MemoryFigure]) -> PeakMemories:
        """Return each figure with its run. Ask about those that have none, or that contradict an earlier figure."""
        peaks: PeakMemories = []
        for figure in islice(figures, _MAX_FIGURES):
            run = self._run_of_table_cell(figure) if figure.labels else self._run_of_output(figure)
            if run is None:
                self.questions.ask(f"which run needs {figure.size}? That figure is left out", figure.line)
                continue
            run = self._equivalent_run(self.fixer.fix(run), [*self.commands, *(run for run, _ in peaks)])
            earlier = stated_peak(run, peaks)
            if earlier is None:
                peaks.append((run, figure.size))
            elif earlier != figure.size:
                question = f"{figure.size} is left out, because it seems to belong to the same run as {earlier}"
                self.questions.ask(question, figure.line)
        if first_unread := next(figures, None):
            self.questions.ask(f"only the first {_MAX_FIGURES} figures were read", first_unread.line)
        return peaks

    def _run_of_output(self, figure: MemoryFigure) -> Run | None:
        """Return the run that printed a figure: that of the compiler in its caption, or else the last before it."""
        compilers = _compilers_in(figure.caption.lower())
        if len(compilers) != 1:
            return next((run for run in reversed(self.commands) if run.line < figure.line), None)
        command = next((run for run in reversed(self.commands) if run.compiler == compilers[0]), None)
        return command or self._run_of_table_cell(replace(figure, labels=compilers))

    def _run_of_table_cell(self, figure: MemoryFigure) -> Run | None:
        """Return the nearest command, changed as the figure's labels say, or None if they are not clear."""
        labels = [label.lower() for label in figure.labels]
        all_labels = " ".join(labels)
        words = _WORD.findall(_SEQUENCE_LENGTH.sub("", all_labels))
        if not all(word in self.model_names or _UNDERSTOOD_WORD.fullmatch(word) for word in words):
            return None
        # "Thunder's FSDP" names a wrapper. It decides the compiler only if no other label does.
        candidates = [*(_THUNDER_FSDP.sub("", label) for label in labels), *labels]
        compiler, label = next(((name, label) for label in candidates for name in _compilers_in(label)), (None, ""))
        if compiler is None and len({run.compiler for run in self.commands}) > 1:
            return None
        sizes, sharding = self._size_flags(figure), _sharding_flags(all_labels)
        if not (sizes or sharding or compiler or len(self.commands) == 1):
            return None
        same_compiler = [run for run in self.commands if compiler in (None, run.compiler)]
        # Another compiler's command is the better base if only it is distributed, or only it has these sizes.
        base = max(
            [*same_compiler, *self.commands],
            key=lambda run: ("distributed_mode" in run.flags, sizes.items() <= run.flags.items()),
        )
        compile_flag = same_compiler[0].compile_flag if same_compiler else str(compiler)
        if compiler == "thunder" and (spelt_out := _COMPILE_FLAG.search(label)):
            compile_flag = spelt_out[0]
        if (compiler or base.compiler) == "thunder":
            if any(map(_THUNDER_FSDP.search, labels)) or "jit" in label:
                # Until ThunderFX became the default, thunder.jit had no word of its own.
                compile_flag = _with_frontend(compile_flag, "jit" if self.fixer.day >= THUNDERFX_DEFAULT else None)
            elif re.search(r"fx|dynamo", label) or re.search(r"fsdp ?v?[12]", all_labels):
                compile_flag = _with_frontend(compile_flag, "dynamo")
        return base.with_flags(**sizes | sharding | {"compile": compile_flag})

    def _size_flags(self, figure: MemoryFigure) -> dict[str, Any]:
        """Return the model and sizes of a figure. Its row overrides its labels, and those override its caption."""
        texts = {}
        for text in (figure.caption.lower(), " ".join(figure.labels).lower()):
            if models := [word for word in _WORD.findall(text) if word in self.model_names]:
                texts["model_name"] = self.model_names[models[-1]]
            if lengths := _SEQUENCE_LENGTH.findall(text):
                texts["block_size"] = lengths[-1]
        return parse_flags(texts | figure.flag_texts, figure.line, self.questions)

    def _equivalent_run(self, run: Run, known_runs: list[Run]) -> Run:
        """Return the known run whose flags mean the same as those of `run`, or else `run` itself."""
        block_size = run.flags.get("block_size")
        is_default = block_size == self._default_block_size(run)
        if is_default and all(known.flags.get("block_size") != block_size for known in known_runs):
            run = run.with_flags(block_size=None)
        meaning = self._meaning(run)
        return next((known for known in known_runs if self._meaning(known) == meaning), run)

    def _meaning(self, run: Run) -> object:
        """Return a value that is equal for two runs that do the same, however their flags are spelt."""
        block_size = run.flags.get("block_size", self._default_block_size(run))
        model, resolved = (run.flags["model_name"], run.flags.get("n_layers"), block_size), self.fixer.resolve(run)
        return model, resolved.compiler, resolved.sharding, resolved.training, run.env

    def _default_block_size(self, run: Run) -> int | None:
        return self.fixer.catalogue.config(run.flags["model_name"])["block_size"] if self.fixer.catalogue else None


def stated_peak(run: Run, peaks: PeakMemories) -> str | None:
    """Return the peak memory that the report gives for a run, if it gives one."""
    return next((size for measured, size in peaks if measured.settings == run.settings), None)


def _compilers_in(text: str) -> list[str]:
    return [compiler for compiler, pattern in _COMPILERS.items() if re.search(pattern, text)]


def _with_frontend(compile_flag: str, frontend: str | None) -> str:
    """Return a value of `--compile` with this one of `jit` and `dynamo`, or neither. A right one keeps its spelling."""
    words = re.split(r"[_+-]", compile_flag)
    wanted = [word for word in words if word == frontend or word not in ("jit", "dynamo")]
    if frontend and frontend not in words:
        wanted.append(frontend)
    return compile_flag if wanted == words else "_".join(wanted)


def _sharding_flags(label: str) -> dict[str, str]:
    """Return the flags that words such as FSDP2 and ZeRO-3 stand for."""
    flags = {}
    if mode := re.search(r"fsdp ?v?2|fsdp|ddp", label):
        flags["distributed_mode"] = "fsdp2" if mode[0].endswith("2") else mode[0]
    if zero := re.search(r"(hybrid_)?zero-?([23])", label):
        flags["shard_mode"] = f"{zero[1] or ''}zero{zero[2]}"
    return flags
