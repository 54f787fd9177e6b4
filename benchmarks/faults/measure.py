"""Runs the benchmark's cases through `repro`, and reads what their verdicts say."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.kinds import KINDS, case_of
from repro.registry.checks import CHECKS

VALUE_CHECKS = ("loss", "gradients", "weights")


def _repro(*arguments: str) -> Any:
    process = subprocess.run([sys.executable, "-m", "repro", *arguments, "--json"], capture_output=True, text=True)
    if not process.stdout:
        raise RuntimeError(process.stderr)
    return json.loads(process.stdout)


def verdict_of(folder: Path, case: dict[str, Any]) -> Any:
    """Run a case into `folder` and return its verdict. A run that is already there is only judged again."""
    if (folder / "verdict.json").exists():
        return _repro("judge", str(folder))
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    (file := folder.with_name(f"{folder.name}.yaml")).write_text(json.dumps(case, indent=1))
    return _repro("run", str(file), "--scale=cpu", "--jobs=2", f"--out={folder}")


def rejudged(folder: Path, variant: str | None = None, calibrated: bool = True) -> Any:
    """Return the verdict that a run would have had with only `variant` beside the reference, or with no calibration."""
    with tempfile.TemporaryDirectory() as name:
        run = json.loads((folder / "run.json").read_text())
        reference, *others = run["question"]["units"]
        units = run["question"]["units"] = [reference, *(unit for unit in others if variant in (None, unit["variant"]))]
        Path(name, "run.json").write_text(json.dumps(run))
        for unit in units:
            shutil.copytree(folder / "records" / unit["variant"], Path(name, "records", unit["variant"]))
        if not calibrated:
            job = Path(name, "records", reference["variant"], "values", "job.json")
            job.write_text(json.dumps(json.loads(job.read_text()) | {"calibrate_up_to": 0}))
        return _repro("judge", name)


def _shows_a_wrong_value(finding: Any) -> bool:
    """Return whether a finding is a violation by a variant that ran to its end, and not a crash."""
    return finding["result"] == "violated" and bool(CHECKS[finding["check"]].needs)


@dataclass(frozen=True)
class FaultOutcome:
    """What the verdict made of one planted fault."""

    caught: bool
    localised: bool
    """Whether the cause has the right kind, step and tensor."""
    cause: str

    @classmethod
    def of(cls, verdict: Any, name: str) -> "FaultOutcome":
        """Read the verdict on the fault of this name."""
        violations = [finding for finding in verdict["findings"] if finding["result"] == "violated"]
        caught = bool(violations) and all(
            _shows_a_wrong_value(finding) and finding["variant"] != "healthy" for finding in violations
        )
        cause, fault = verdict["cause"] or {}, KINDS[name]
        place = (cause.get("kind"), cause.get("step"), cause.get("tensor"))
        localised = caught and place == (fault.cause, fault.step, fault.tensor)
        return cls(caught, localised, cause.get("summary", verdict["reason"]))


def planted(folder: Path, names: list[str], dtype: str, seed: int) -> dict[str, FaultOutcome]:
    """Run the named faults, and judge each alone against the healthy variant."""
    outcomes: dict[str, FaultOutcome] = {}
    for tied in sorted({KINDS[name].tied for name in names}):
        variants = {name: KINDS[name].variant() for name in names if KINDS[name].tied == tied}
        run = folder / (f"faults-{dtype}-tied" if tied else f"faults-{dtype}")
        verdict_of(run, case_of(variants, dtype, seed, tied))
        outcomes |= {name: FaultOutcome.of(rejudged(run, name), name) for name in variants}
    return outcomes


def smallest(folder: Path, kind: str, sizes: list[float], dtype: str, seed: int) -> float | None:
    """Return the smallest size of a fault such that it and every larger one are caught."""
    variants = {f"size-{size:g}": KINDS[kind].variant(size) for size in sizes}
    for variant in variants.values():
        variant["flags"] = {}  # One rank with no wrapper is the quickest.
    findings = verdict_of(folder / f"sweep-{kind}-{dtype}", case_of(variants, dtype, seed))["findings"]
    caught = {finding["variant"] for finding in findings if _shows_a_wrong_value(finding)}
    return next((size for index, size in enumerate(sizes) if caught >= set(list(variants)[index:])), None)


@dataclass(frozen=True)
class HealthyOutcome:
    """What the verdict made of one healthy case."""

    comparisons: int
    alarms: list[str]
    undecided: list[str]
    nearest: dict[str, float]
    """By check, the largest fraction of its limit that any error reached."""

    @classmethod
    def of(cls, verdict: Any) -> "HealthyOutcome":
        """Read the verdict on a healthy case."""
        by_result, by_check = defaultdict(list), defaultdict(list)
        for finding in verdict["findings"]:
            by_result[finding["result"]].append(f"{finding['variant']}, {finding['check']}: {finding['summary']}")
            if finding["value"] is not None:
                by_check[finding["check"]].append(finding)
        nearest = {
            check: max(
                (finding["value"] / finding["limit"] for finding in by_check[check] if finding["limit"]), default=0.0
            )
            for check in VALUE_CHECKS
        }
        compared = {finding["variant"] for finding in by_check["gradients"]}
        return cls(len(compared), by_result["violated"], by_result["inconclusive"], nearest)
