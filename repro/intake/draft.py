"""Puts together the draft case of a report."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from itertools import islice
from typing import Any

from repro.base.schema import FORMAT
from repro.base.text import listing
from repro.case.invariants import CheckName
from repro.intake import claims
from repro.intake.arrange import arrange, cells_of
from repro.intake.environment import Environment, environment_of
from repro.intake.labels import run_of
from repro.intake.lines import Line, lines_of
from repro.intake.questions import Questions, one_line
from repro.intake.repair import Repairer
from repro.intake.report import Report
from repro.intake.runs import Found, Run, find_runs
from repro.intake.statements import LAUNCHER
from repro.intake.symptoms import OUT_OF_MEMORY, Symptoms, symptoms_of
from repro.intake.tables import figures_in
from repro.stack.catalogue import Catalogue
from repro.stack.releases import Releases
from repro.stack.spec import StackSpec

_MOST_FIGURES = 64


@dataclass(frozen=True)
class Known:
    """What has been published."""

    releases: Releases
    stacks: dict[str, StackSpec]
    """The shipped ones, the oldest first."""
    catalogue: Callable[[str], Catalogue | None]
    """By LitGPT's version."""


@dataclass(frozen=True)
class Draft:
    case: dict[str, Any]
    questions: list[str]
    runnable: bool
    """If not, `case` is the skeleton of one with a workload."""


def draft_of(report: Report, day: date | None, known: Known) -> Draft:
    questions, lines = Questions(), lines_of(report.text)
    found = find_runs(lines, questions)
    environment = environment_of(lines, day, report.filed, known.releases, _with_the_models(known, found), questions)

    def own(some: list[Line]) -> list[Line]:
        """In a comment, a symptom is as likely a guess."""
        return [each for each in some if each.number < (report.comments_from or each.number + 1)]

    symptoms = symptoms_of(own(lines), own(found.prose), questions)
    case = {"format": FORMAT, "title": _title(lines), **({"issue": report.url} if report.url else {})}
    case |= {"date": environment.day, "stack": environment.stack}
    if not found.runs:
        return Draft(case | _skeleton(found, symptoms, questions), questions.listed(), False)
    body = _Body(lines, found, symptoms, environment, known, questions).keys()
    return Draft(case | body, questions.listed(), True)


def _with_the_models(known: Known, found: Found) -> dict[str, StackSpec]:
    """The shipped stacks up to the last whose LitGPT has the report's models: it has dropped some over time."""
    models = {run.flags["model_name"].rpartition("/")[2].lower() for run in found.runs if "model_name" in run.flags}
    catalogues = [known.catalogue(_litgpt(each)) for each in known.stacks.values()]
    fitting = [index for index, each in enumerate(catalogues) if each and models <= set(map(str.lower, each.models))]
    return dict(list(known.stacks.items())[: fitting[-1] + 1]) if fitting else known.stacks


def _title(lines: list[Line]) -> str:
    first = lines[0] if lines else Line(0, "", True)
    is_title = not (first.is_code or first.text.startswith(("#", "$")) or re.search(r"--\w|\w=", first.text))
    return (is_title and one_line(first.text.removeprefix("title:"), 200)) or "An imported report"


def _skeleton(found: Found, symptoms: Symptoms, questions: Questions) -> dict[str, Any]:
    for script in found.scripts[:1]:
        questions.ask(f"is {script} at hand? To judge a crash, `script:` runs it unchanged in place of a workload")
    checks = claims.checks_for(symptoms, False)
    keys = {
        "nodes": 1,
        "gpus_per_node": 1,
        "workload": "bug.py",
        "flags": {"max_iters": 3},
        "variants": {"eager": {}, "thunder": {"flags": {"compile": "thunder"}}},
        "invariants": claims.invariants_of(checks),
    }
    bug = claims.bug_of(symptoms, checks, [], [], lambda _: {}, questions)
    return keys | ({"bug": bug} if bug else {})


class _Body:
    """Of a report that runs the benchmark."""

    def __init__(
        self,
        lines: list[Line],
        found: Found,
        symptoms: Symptoms,
        environment: Environment,
        known: Known,
        questions: Questions,
    ) -> None:
        self._lines, self._prose, self._symptoms, self._questions = lines, found.prose, symptoms, questions
        self._catalogue = known.catalogue(environment.versions["litgpt"])
        self._repair = Repairer(environment.day, self._catalogue, questions)
        self._commands = [self._repair(each) for each in found.runs]
        self._commands += self._mentioned_thunder()
        catalogues = (known.catalogue(_litgpt(each)) for each in known.stacks.values())
        self._models = {name.lower(): name for each in [*catalogues, self._catalogue] if each for name in each.models}
        self._models |= {each.flags["model_name"].lower(): each.flags["model_name"] for each in self._commands}

    def keys(self) -> dict[str, Any]:
        sizes = self._sizes()
        checks = claims.checks_for(self._symptoms, bool(sizes))
        compares = bool(set(checks) & set(claims.COMPARING))
        runs = [run for run, _ in sizes]
        cells = self._comparable(
            [self._with_reference(each) for each in cells_of([*self._commands, *runs], compares)], sizes
        )
        checks = self._judgeable(checks, cells)
        kept = [each for each in self._commands if any(each.setup == run.setup for cell in cells for run in cell)]
        laid_out = arrange(cells, kept or self._commands)
        keys = {key: value for key, value in laid_out.keys.items() if key in ("nodes", "gpus_per_node", "model")}
        about_memory = "peak_memory" in checks or self._symptoms.error == OUT_OF_MEMORY
        rest = {
            "gpu_memory": claims.card_of(self._lines, self._questions) if about_memory else None,
            "start": "own",
            **laid_out.keys,
            "invariants": claims.invariants_of(checks),
            "reported": [laid_out.place(run) | {"peak_memory": size} for run, size in sizes],
            "bug": claims.bug_of(self._symptoms, checks, cells, sizes, laid_out.place, self._questions),
        }
        return keys | {key: value for key, value in rest.items() if value}

    def _mentioned_thunder(self) -> list[Run]:
        """As in "now add `--compile thunder`"."""
        if any(each.family == "thunder" for each in self._commands):
            return []
        for line in (each for each in self._lines if not LAUNCHER.search(each.text)):
            if found := re.search(r"--compile[= ]([\w+-]{0,40}thunder[\w+-]{0,40})", line.text):
                self._questions.ask(f"does {found[0]} go with the first command? The draft has that too", line.number)
                return [self._repair(self._commands[0].but(compile=found[1]))]
        return []

    def _sizes(self) -> claims.Sizes:
        """Each reported figure, with its run."""
        about_memory = "peak_memory" in self._symptoms.checks or self._symptoms.error == OUT_OF_MEMORY
        figures = figures_in(self._lines, about_memory, self._questions)
        sizes: claims.Sizes = []
        for figure in islice(figures, _MOST_FIGURES):
            run = run_of(figure, self._commands, self._models, self._repair.day, self._questions)
            if run is None:
                self._questions.ask(f"which run needs {figure.size}? That figure is left out", figure.line)
                continue
            run = self._as_known(self._repair(run), [*self._commands, *(each for each, _ in sizes)])
            earlier = next((size for each, size in sizes if each.setup == run.setup), None)
            if earlier is None:
                sizes.append((run, figure.size))
            elif earlier != figure.size:
                self._questions.ask(f"{figure.size} reads as the same run as {earlier}, and is left out", figure.line)
        if left := next(figures, None):
            self._questions.ask(f"only the first {_MOST_FIGURES} figures were read", left.line)
        return sizes

    def _as_known(self, run: Run, known: list[Run]) -> Run:
        """The one of `known` that is the same in other words, or else `run`."""

        def meaning(one: Run) -> object:
            named = self._catalogue.config(one.flags["model_name"])["block_size"] if self._catalogue else None
            sizes = one.flags["model_name"], one.flags.get("n_layers"), one.flags.get("block_size", named)
            found = self._repair.meaning(one)
            return sizes, found.compiler, found.sharding, found.training, one.env

        if (
            self._catalogue
            and run.flags.get("block_size") == self._catalogue.config(run.flags["model_name"])["block_size"]
        ):
            run = (
                run
                if any(each.flags.get("block_size") == run.flags["block_size"] for each in known)
                else run.but(block_size=None)
            )
        wanted = meaning(run)
        return next((each for each in known if meaning(each) == wanted), run)

    def _with_reference(self, cell: list[Run]) -> list[Run]:
        if cell[0].family != "thunder" and (cell[1:] or cell[0].family == "eager"):
            return cell
        text = " ".join(each.text.lower() for each in self._prose)
        mentioned = re.search(r"\binductor\b|torch[. ]compile", text) or any(
            "--compile inductor" in e.text for e in self._lines
        )
        other = "inductor" if mentioned and cell[0].family == "thunder" else "eager"
        self._questions.ask(f"no command has a reference; the draft adds the same with compile: {other}", cell[0].line)
        return [self._repair(cell[0].but(compile=other)), *cell]

    def _comparable(self, cells: list[list[Run]], sizes: claims.Sizes) -> list[list[Run]]:
        lone = [cell for cell in cells if not cell[1:] and all(run.setup != cell[0].setup for run, _ in sizes)]
        if len(lone) == len(cells):
            return cells
        for cell in lone:
            self._questions.ask("this command is left out: no other has its sizes, to compare it with", cell[0].line)
        return [cell for cell in cells if cell not in lone]

    def _judgeable(self, checks: list[CheckName], cells: list[list[Run]]) -> list[CheckName]:
        lost = [each for each in checks if each in claims.COMPARING and all(not cell[1:] for cell in cells)]
        if lost:
            self._questions.ask(f"what is the run to be compared with? Add a variant, to check {listing(lost)}")
        return [each for each in checks if each not in lost]


def _litgpt(stack: StackSpec) -> str:
    return next(each for each in stack.packages if each.startswith("litgpt==")).partition("==")[2]
