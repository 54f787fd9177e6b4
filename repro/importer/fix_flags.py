"""Makes a run one that a case accepts, and asks about all that it has to change."""

import re
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches

from repro.case.flags import Flags
from repro.case.resolve_flags import FlagError, ResolvedFlags, resolve_flags
from repro.importer.questions import Questions
from repro.importer.runs import Run
from repro.models.litgpt.catalogue import Catalogue

_DEFAULT_MODEL = "Llama-2-7b-hf"
_KNOWN_WORDS = ("dynamo", "inductor", "cudnn")


@dataclass(frozen=True)
class Repairer:
    day: date
    catalogue: Catalogue | None
    """That of the draft's LitGPT."""
    questions: Questions

    def __call__(self, run: Run) -> Run:
        run = self._with_model(run)
        while True:  # Each round removes a flag or makes it plainer.
            try:
                self.meaning(run)
                return run
            except FlagError as error:
                name = next(each for each in error.flags if each in run.flags)
                other = _plainer(name, str(run.flags[name]))
                instead = f"has {other}" if other else "leaves it out"
                self.questions.ask(
                    f"--{name} {run.flags[name]}: {error}. For {run.family}, the draft {instead}", run.line
                )
                run = run.but(**{name: other})

    def meaning(self, run: Run) -> ResolvedFlags:
        return resolve_flags(Flags.model_validate(run.flags), self.day, run.nodes, run.gpus_per_node, False, False)

    def _with_model(self, run: Run) -> Run:
        stated = run.flags.get("model_name")
        if stated is None:
            self.questions.ask(f"which model? The draft has the benchmark's default, {_DEFAULT_MODEL}", run.line)
        name = stated or _DEFAULT_MODEL
        try:
            name = self.catalogue.find(name) if self.catalogue else name
        except ValueError:
            assert self.catalogue is not None
            name = get_close_matches(name[:60], self.catalogue.models, n=1, cutoff=0)[0]
            asked = f"LitGPT {self.catalogue.litgpt} has no model {stated}; the draft has the nearest name, {name}"
            self.questions.ask(asked, run.line)
        return run.but(model_name=name)


def _plainer(name: str, value: str) -> str | None:
    if name == "distributed_mode":
        return "fsdp" if value == "fsdp2" else None
    if name == "shard_mode":
        return value.removeprefix("hybrid_") if value.startswith("hybrid_") else None
    if name != "compile":
        return None
    if "thunder" not in value.lower():
        return "inductor" if re.search(r"inductor|compile", value.lower()) else None
    words = value.lower().replace("fx", "dynamo")
    kept = [each + "_cat" * (f"{each}_cat" in words and each == "inductor") for each in _KNOWN_WORDS if each in words]
    return "_".join(["thunder", *kept])
