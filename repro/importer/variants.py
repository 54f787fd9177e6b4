"""Groups the runs of a report into cells and variants, and writes them as the keys of a case.

A cell holds runs that can be compared with each other. Its first run is the reference, with which the others are
compared.
"""

import re
from typing import Any

from repro.importer.flag_review import FlagFixer
from repro.importer.memory_figures import PeakMemories, stated_peak
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.runs import Run
from repro.importer.shell import LAUNCH_PROGRAM
from repro.utils.text import listing

_SIZE_FLAGS = ("model_name", "n_layers", "block_size")
"""Runs that differ in any of these flags cannot be compared, and so belong to different cells."""
_CASE_KEYS = {"nodes": "nodes", "gpus_per_node": "gpus_per_node", "model_name": "model"}
"""The settings of a run that a case writes as keys of their own, outside `flags`."""
_REFERENCE_ORDER = ("eager", "inductor", "thunder")
_TRAINING_SETTINGS = {
    "steps": "its number of steps",
    "seed": "its seed",
    "distinct_samples": "its global batch size",
    "dynamic_lengths": "its sequence lengths",
    "learning_rate": "its learning rate",
    "weight_decay": "its weight decay",
}
"""The fields of `TrainingConfig` that change the values that a run computes, with what a question calls them."""


def implied_thunder_runs(lines: list[Line], commands: list[Run], fixer: FlagFixer, questions: Questions) -> list[Run]:
    """Return the run that a sentence like "now add `--compile thunder`" describes, if no command uses Thunder."""
    if any(run.compiler == "thunder" for run in commands):
        return []
    for line in lines:
        flag = re.search(r"--compile[= ]([\w+-]{0,40}thunder[\w+-]{0,40})", line.text)
        if flag and not LAUNCH_PROGRAM.search(line.text):
            questions.ask(f"does {flag[0]} go with the first command? The draft adds such a variant", line.number)
            return [fixer.fix(commands[0].with_flags(compile=flag[1]))]
    return []


def group_into_cells(runs: list[Run], split_by_size: bool) -> list[list[Run]]:
    """Return the distinct runs in one cell, or in one for each size of model, with the best reference first."""
    cells: dict[object, list[Run]] = {}
    for run in runs:
        cell = cells.setdefault(tuple(map(run.flags.get, _SIZE_FLAGS)) if split_by_size else None, [])
        if all(member.settings != run.settings for member in cell):
            cell.append(run)
    return [sorted(cell, key=lambda run: _REFERENCE_ORDER.index(run.compiler)) for cell in cells.values()]


def mentions_inductor(lines: list[Line], prose: list[Line]) -> bool:
    """Return whether the report mentions Inductor or torch.compile, with which it then probably compares Thunder."""
    in_words = re.search(r"\binductor\b|torch[. ]compile", " ".join(line.text.lower() for line in prose))
    return bool(in_words) or any("--compile inductor" in line.text for line in lines)


def with_reference(cell: list[Run], prefers_inductor: bool, fixer: FlagFixer, questions: Questions) -> list[Run]:
    """Return the cell, with a new first run if none of its own can serve as the reference.

    The new reference is eager, except that `prefers_inductor` compares Thunder with Inductor.
    """
    first = cell[0]
    if first.compiler == "eager" or (first.compiler == "inductor" and len(cell) > 1):
        return cell
    compiler = "inductor" if prefers_inductor and first.compiler == "thunder" else "eager"
    questions.ask(f"no command can be the reference, so the draft adds a copy with compile: {compiler}", first.line)
    return [fixer.fix(first.with_flags(compile=compiler)), *cell]


def without_lone_runs(cells: list[list[Run]], peaks: PeakMemories, questions: Questions) -> list[list[Run]]:
    """Drop the cells that have only one run and no reported figure, unless that would drop them all."""
    lone_cells = [cell for cell in cells if len(cell) == 1 and stated_peak(cell[0], peaks) is None]
    if len(lone_cells) == len(cells):
        return cells
    for cell in lone_cells:
        questions.ask("this command is left out, because no other has the same sizes to compare with", cell[0].line)
    return [cell for cell in cells if cell not in lone_cells]


def ask_about_training_differences(cell: list[Run], fixer: FlagFixer, questions: Questions) -> None:
    """Ask about each run that trains differently from its reference, and so gives other values without any bug."""
    for run in cell[1:]:
        actual, expected = fixer.resolve(run).training, fixer.resolve(cell[0]).training
        if fields := [field for field in _TRAINING_SETTINGS if getattr(actual, field) != getattr(expected, field)]:
            differences = listing(_TRAINING_SETTINGS[field] for field in fields)
            problem = f"this command differs from the reference in {differences}"
            questions.ask(f"{problem}, so its values would differ even without a bug", run.line)


class CaseLayout:
    """Names the cells and variants, and writes each setting once: for the whole case, for a cell or for a variant.

    The settings that the report's commands share go to the top of the case, except `compile`. The sizes of the model
    go to the cells, if there are several. Everything else goes to the variants, which the cells share.
    """

    def __init__(self, cells: list[list[Run]], commands: list[Run]) -> None:
        self._cells = cells
        self._has_matrix = len(cells) > 1
        kept_settings = [run.settings for cell in cells for run in cell]
        commands = [run for run in commands if run.settings in kept_settings] or commands
        self._shared = {
            key: value
            for key, value in commands[0].settings.items()
            if key in _CASE_KEYS or (key != "compile" and all(run.settings.get(key) == value for run in commands))
        }
        self._variants = _by_name([(run.compiler, self._overrides(run)) for cell in cells for run in cell])
        self._matrix = _by_name(
            [(cell[0].flags["model_name"].rpartition("/")[2], self._overrides(cell[0], of_cell=True)) for cell in cells]
        )

    def case_keys(self) -> dict[str, Any]:
        """Return the shared settings, `variants` and, if there are several cells, `matrix`."""
        keys = _as_case_keys(self._shared)
        keys["variants"] = {name: _as_case_keys(overrides) for name, overrides in self._variants.items()}
        if self._has_matrix:
            keys["matrix"] = {
                name: _as_case_keys(overrides) | {"variants": [self.locate(run)["variant"] for run in cell]}
                for (name, overrides), cell in zip(self._matrix.items(), self._cells, strict=False)
            }
        return keys

    def locate(self, run: Run) -> dict[str, str]:
        """Return the keys with which a claim or a reported figure refers to a run: `variant`, and perhaps `cell`."""
        cell = {"cell": _name_of(self._overrides(run, of_cell=True), self._matrix)} if self._has_matrix else {}
        return cell | {"variant": _name_of(self._overrides(run), self._variants)}

    def _overrides(self, run: Run, of_cell: bool = False) -> dict[str, Any]:
        """Return what a run's variant, or its cell, must change in the shared settings. None unsets a setting."""
        inherited = self._shared | {"compile": "eager"}
        return {
            key: value
            for key, value in (dict.fromkeys(self._shared) | run.settings).items()
            if value != inherited.get(key) and (self._has_matrix and key in _SIZE_FLAGS) == of_cell
        }


def _name_of(overrides: dict[str, Any], named: dict[str, dict[str, Any]]) -> str:
    return next(name for name in named if named[name] == overrides)


def _by_name(entries: list[tuple[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Give a unique name to each distinct set of overrides.

    A name is the entry's base name, followed by the values that tell it from the other entries with that base name.
    """
    named: dict[str, dict[str, Any]] = {}
    for base_name, overrides in entries:
        if overrides in named.values():
            continue
        siblings = [sibling for name, sibling in entries if name == base_name]
        distinct = {
            key: value for key, value in overrides.items() if any(other.get(key) != value for other in siblings)
        }
        words = [distinct.pop("compile", base_name), *(_name_word(key, value) for key, value in distinct.items())]
        name = re.sub(r"[^A-Za-z0-9_.+]+", "-", "-".join(words))[:56].strip("-_.+") or "run"
        named[_unused_name(name, named)] = overrides
    return named


def _unused_name(name: str, taken: dict[str, Any]) -> str:
    """Return the name, with a number if it is taken. Names become folders, so upper and lower case count as equal."""
    folded = {other.casefold() for other in taken}
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(folded) + 2))]
    return next(candidate for candidate in candidates if candidate.casefold() not in folded)


def _name_word(key: str, value: Any) -> str:
    """Return the part of a name that stands for one setting, such as `zero3`, `seed-1` or `no-dynamic`."""
    if key.startswith("$") or value is None or isinstance(value, bool):
        word = key.lstrip("$").lower()
        return f"no-{word}" if value in (None, False) else word
    return value if isinstance(value, str) else f"{key}-{value}"


def _as_case_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Sort the flat settings of a run into the keys that a case has for them."""
    keys = {case_key: settings[key] for key, case_key in _CASE_KEYS.items() if key in settings}
    env = {key[1:]: value for key, value in settings.items() if key.startswith("$") and value is not None}
    flags = {key: value for key, value in settings.items() if not key.startswith("$") and key not in _CASE_KEYS}
    return keys | {key: mapping for key, mapping in (("env", env), ("flags", flags)) if mapping}
