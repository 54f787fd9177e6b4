"""A report that is to leave this machine: with what a stranger needs besides the verdict, and with no secret."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from repro import __version__
from repro.case.source import copies_folder
from repro.protocol.records import RankEnvironment
from repro.report.view import ReportView, view_of
from repro.run.folder import CASE, RunResult
from repro.utils import paths
from repro.utils.errors import BadInput
from repro.utils.redact import Redactor
from repro.utils.text import listing, printable

_SHOWN = ("torch", "lightning-thunder", "litgpt", "nvfuser", "triton", "nvidia-cudnn-frontend", "nvidia-nccl")
_TRACE_LINES, _TRACES = 30, 3
_ENVIRONMENT = re.compile(r'(?<=File ")[^"]*/(site|dist)-packages')


@dataclass(frozen=True)
class RedactedReport:
    judged: RunResult
    sheet: ReportView
    scrub: Redactor

    @classmethod
    def of(cls, judged: RunResult) -> "RedactedReport":
        return cls(judged, view_of(judged), Redactor(judged.case))

    def line(self, text: object) -> str:
        """Every format passes each text through this or `block`, before it escapes it."""
        return printable(self.scrub(str(text)))

    def block(self, text: str) -> str:
        return "\n".join(map(printable, self.scrub(text).splitlines()))

    @property
    def rerun(self) -> str:
        return f"repro {self.judged.description.rerun}"

    @property
    def case(self) -> str | None:
        """Its text, unless the reader has it, or it might keep a secret."""
        with suppress(BadInput, ValueError, IndexError):
            if shlex.split(self.judged.description.rerun)[1] not in paths.shipped(paths.CASES):
                self.scrub.fit_for_its_case()
                return self.judged.case
        return None

    @property
    def needs(self) -> str | None:
        """What the rerun line reads that the report does not hold."""
        with suppress(ValueError, IndexError):
            words = shlex.split(self.judged.description.rerun)
            files = [f"your own site file in place of {b}" for a, b in pairwise(words) if a == "--site"]
            if words[1] not in paths.shipped(paths.CASES):
                files += sorted(each.name for each in copies_folder(self.judged.folder / CASE).glob("*"))
                files += [words[1]] * (self.case is None)
            if files:
                return f"It needs {listing(files)}. A bundle of this run holds the case and its files."
        return None

    @property
    def versions(self) -> list[str]:
        """What the ranks really imported."""
        owners: dict[str, list[str]] = {}
        for variant, environment in self.judged.details.environments.items():
            owners.setdefault(_versions(environment), []).append(variant)
        lines = [f"{listing(names)}: {line}" if len(owners) > 1 else line for line, names in owners.items()]
        return [*lines, f"Judged by thunder-repro {__version__}"]

    @property
    def traces(self) -> list[tuple[str, str]]:
        """Where the first failing rank of a variant stood, each with a heading."""
        found: dict[str, str] = {}
        for variant, failure in self.judged.verdict.failures.items():
            lines = self.block(failure.stacks.get(failure.rank or 0, "")).strip().splitlines()
            lines = [_ENVIRONMENT.sub("...", line[:500]) for line in lines if line.strip(" ^~")]
            kept = lines[-_TRACE_LINES:]
            if kept:
                text = "\n".join(["..."] * (len(lines) > len(kept)) + kept)
                found.setdefault(text, f"Rank {failure.rank} of {variant}")
        return [(heading, text) for text, heading in found.items()][:_TRACES]


def _versions(environment: RankEnvironment) -> str:
    packages = {name.lower().replace("_", "-"): version for name, version in environment.packages.items()}
    shown = [(name, packages[name]) for each in _SHOWN for name in packages if name.partition("-cu1")[0] == each]
    on_gpu = environment.device_bytes is not None
    named = [f"{name} {version}" for name, version in shown if on_gpu or name in _SHOWN[:3]]
    return f"{', '.join([f'Python {environment.python}', *named])}, on {environment.device}"
