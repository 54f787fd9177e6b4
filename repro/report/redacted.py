"""Prepares a run's report for posting: adds what a stranger needs besides the verdict, and removes secrets."""

import re
from dataclasses import dataclass

from repro import __version__
from repro.case.source import copies_folder
from repro.protocol.records import RankEnvironment
from repro.report.view import ReportView, view_of
from repro.run.folder import CASE, RunResult
from repro.utils.errors import BadInput
from repro.utils.redact import Redactor
from repro.utils.text import listing, printable

_PACKAGES = ("torch", "lightning-thunder", "litgpt")
_GPU_PACKAGES = ("nvfuser", "triton", "nvidia-cudnn-frontend", "nvidia-nccl")
"""These are listed only for ranks that had a GPU. Their real names may end in a CUDA version, such as `-cu12`."""
_MAX_TRACEBACKS, _MAX_TRACEBACK_LINES, _MAX_LINE_LENGTH = 3, 30, 500
_SITE_PACKAGES = re.compile(r'(?<=File ")[^"]*/(site|dist)-packages')


@dataclass(frozen=True)
class RedactedReport:
    """A run's report on its way to being posted.

    Its parts are not redacted in advance. A format must pass every text through `line` or `block`, and only then
    escape it, because an escaped secret would no longer be recognised.
    """

    result: RunResult
    view: ReportView
    redact: Redactor

    @classmethod
    def of(cls, result: RunResult) -> "RedactedReport":
        """Return the report of a result that has its details."""
        return cls(result, view_of(result), Redactor(result.case))

    def line(self, text: object) -> str:
        """Return the text as one line, without secrets or control characters."""
        return printable(self.redact(str(text)))

    def block(self, text: object) -> str:
        """Return the text with its line breaks, and without secrets or other control characters."""
        return "\n".join(map(printable, self.redact(str(text)).splitlines()))

    @property
    def rerun(self) -> str:
        """The command that repeats the run."""
        return f"repro {self.result.description.rerun}"

    @property
    def case(self) -> str | None:
        """The text of the case, or None if the reader has it as a shipped case or a secret in it cannot be removed."""
        if self.result.options is None or self.result.options.names_a_shipped_case:
            return None
        try:
            self.redact.fit_for_its_case()
        except BadInput:
            return None
        return self.result.case

    @property
    def needs(self) -> str | None:
        """A sentence that names the files which the rerun line reads and the report does not hold."""
        if (options := self.result.options) is None:
            return None
        files = [f"your own site file in place of {options.site}"] if options.site else []
        if not options.names_a_shipped_case:
            files += sorted(file.name for file in copies_folder(self.result.folder / CASE).glob("*"))
            if self.case is None:
                files.append(options.case)
        return (
            f"It needs {listing(files)}. For someone else, repro bundle packs the run with the case and its files."
            if files
            else None
        )

    @property
    def versions(self) -> list[str]:
        """The versions that the ranks really imported, with the variants' names if they differ between variants."""
        variants_by_text: dict[str, list[str]] = {}
        for variant, environment in self.result.details.environments.items():
            variants_by_text.setdefault(_versions_text(environment), []).append(variant)
        differ = len(variants_by_text) > 1
        lines = [f"{listing(variants)}: {text}" if differ else text for text, variants in variants_by_text.items()]
        return [*lines, f"Judged by thunder-repro {__version__}"]

    @property
    def tracebacks(self) -> list[tuple[str, str]]:
        """A heading and the redacted end of the traceback for each variant's first failing rank, without repeats."""
        headings: dict[str, str] = {}
        for variant, failure in self.result.verdict.failures.items():
            lines = self.block(failure.stacks.get(failure.rank or 0, "")).strip().splitlines()
            lines = [_SITE_PACKAGES.sub("...", line[:_MAX_LINE_LENGTH]) for line in lines if line.strip(" ^~")]
            if len(lines) > _MAX_TRACEBACK_LINES:
                lines = ["...", *lines[-_MAX_TRACEBACK_LINES:]]
            if lines:
                headings.setdefault("\n".join(lines), f"Rank {failure.rank} of {variant}")
        return [(heading, text) for text, heading in headings.items()][:_MAX_TRACEBACKS]


def _versions_text(environment: RankEnvironment) -> str:
    installed = {name.lower().replace("_", "-"): version for name, version in environment.packages.items()}
    shown = [f"Python {environment.python}"]
    for package in _PACKAGES if environment.device_bytes is None else _PACKAGES + _GPU_PACKAGES:
        shown += [f"{name} {version}" for name, version in installed.items() if name.partition("-cu1")[0] == package]
    return f"{', '.join(shown)}, on {environment.device}"
