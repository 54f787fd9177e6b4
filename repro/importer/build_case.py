"""The variants, figures and claims of a report that runs the benchmark."""

import re
from itertools import islice
from typing import Any

from repro.case.invariants import CheckName
from repro.importer import claims
from repro.importer.environment import Environment
from repro.importer.fix_flags import Repairer
from repro.importer.group_runs import arrange, cells_of
from repro.importer.labels import run_of
from repro.importer.lines import Line
from repro.importer.questions import Questions
from repro.importer.release_index import ReleaseIndex
from repro.importer.runs import Found, Run
from repro.importer.signature import OUT_OF_MEMORY
from repro.importer.statements import LAUNCHER
from repro.importer.stray_flags import ask_about_mentions
from repro.importer.symptoms import Symptoms
from repro.importer.tables import figures_in
from repro.utils.text import listing

_MOST_FIGURES = 64
_TRAINED = {
    "steps": "its steps",
    "seed": "its seed",
    "distinct_samples": "its global batch",
    "dynamic_lengths": "its lengths",
    "learning_rate": "its rate",
    "weight_decay": "its decay",
}


class Body:
    def __init__(
        self,
        lines: list[Line],
        found: Found,
        symptoms: Symptoms,
        environment: Environment,
        known: ReleaseIndex,
        questions: Questions,
    ) -> None:
        self._lines, self._prose, self._symptoms, self._questions = lines, found.prose, symptoms, questions
        self._catalogue = known.catalogue(environment.versions["litgpt"])
        self._repair = Repairer(environment.day, self._catalogue, questions)
        self._stated = found.runs
        self._commands = [self._repair(each) for each in found.runs]
        self._commands += self._mentioned_thunder()
        catalogues = known.shipped_catalogues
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
        self._ask_about_comparisons(checks, cells)
        ask_about_mentions(self._lines, [*self._stated, *(run for cell in cells for run in cell)], self._questions)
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

    def _ask_about_comparisons(self, checks: list[CheckName], cells: list[list[Run]]) -> None:
        for reference, *others in cells:
            if self._symptoms.error and others and reference in self._commands:
                asked = (
                    f"which command fails? The draft expects any but the one with {reference.compile}, the reference"
                )
                self._questions.ask(asked, reference.line)
            for run in others if {"weights", "loss", "gradients"} & set(checks) else ():
                ours, theirs = (self._repair.meaning(each).training for each in (run, reference))
                if differing := [name for key, name in _TRAINED.items() if getattr(ours, key) != getattr(theirs, key)]:
                    asked = (
                        f"this command differs from the reference in {listing(differing)}, so its values would anyway"
                    )
                    self._questions.ask(asked, run.line)
