"""Runs the benchmark's cases through `repro`, and reads what their verdicts say."""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.kinds import KINDS, case_of

VALUE_CHECKS = ("loss", "gradients", "weights")


def _repro(*arguments: str) -> Any:
    done = subprocess.run([sys.executable, "-m", "repro", *arguments, "--json"], capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def verdict_of(folder: Path, case: dict[str, Any]) -> Any:
    """A run that `folder` already holds is judged again, and not repeated."""
    if (folder / "verdict.json").exists():
        return _repro("judge", str(folder))
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    (file := folder.with_name(f"{folder.name}.yaml")).write_text(json.dumps(case, indent=1))
    return _repro("run", str(file), "--scale=cpu", "--jobs=2", f"--out={folder}")


def rejudged(folder: Path, variant: str | None = None, calibrated: bool = True) -> Any:
    """The verdict that the run would have had with only that variant beside the reference, or with no calibration."""
    with tempfile.TemporaryDirectory() as name:
        run = json.loads((folder / "run.json").read_text())
        reference, *others = run["question"]["units"]
        units = run["question"]["units"] = [reference, *(each for each in others if variant in (None, each["variant"]))]
        Path(name, "run.json").write_text(json.dumps(run))
        for unit in units:
            shutil.copytree(folder / "records" / unit["variant"], Path(name, "records", unit["variant"]))
        if not calibrated:
            job = Path(name, "records", reference["variant"], "values", "job.json")
            job.write_text(json.dumps(json.loads(job.read_text()) | {"calibrate_up_to": 0}))
        return _repro("judge", name)


@dataclass(frozen=True)
class Outcome:
    """Of one planted fault."""

    caught: bool
    placed: bool
    """The cause has the right kind, step and tensor."""
    cause: str

    @classmethod
    def of(cls, verdict: Any, kind: str) -> "Outcome":
        violated = [each for each in verdict["findings"] if each["result"] == "violated"]
        caught = bool(violated) and all(e["check"] != "completes" and e["variant"] != "healthy" for e in violated)
        cause, wanted = verdict["cause"] or {}, KINDS[kind]
        place = (cause.get("kind"), cause.get("step"), cause.get("tensor"))
        placed = caught and place == (wanted.cause, wanted.step, wanted.tensor)
        return cls(caught, placed, cause.get("summary", verdict["reason"]))


def planted(folder: Path, names: list[str], dtype: str, seed: int) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    for tied in sorted({KINDS[name].tied for name in names}):
        variants = {name: KINDS[name].variant() for name in names if KINDS[name].tied == tied}
        run = folder / f"faults-{dtype}{'-tied' * tied}"
        verdict_of(run, case_of(variants, dtype, seed, tied))
        outcomes |= {name: Outcome.of(rejudged(run, name), name) for name in variants}
    return outcomes


def smallest(folder: Path, kind: str, sizes: list[float], dtype: str, seed: int) -> float | None:
    """The size from which on every one is caught."""
    variants = {f"size-{size:g}": KINDS[kind].variant(size) for size in sizes}
    for variant in variants.values():
        variant["flags"] = {}  # One plain rank is the quickest.
    findings = verdict_of(folder / f"sweep-{kind}-{dtype}", case_of(variants, dtype, seed))["findings"]
    caught = {each["variant"] for each in findings if each["result"] == "violated" and each["check"] != "completes"}
    return next((size for at, size in enumerate(sizes) if caught >= set(list(variants)[at:])), None)


@dataclass(frozen=True)
class Calm:
    """Of one healthy case."""

    comparisons: int
    alarms: list[str]
    undecided: list[str]
    nearest: dict[str, float]
    """By check: the largest share of its limit that any error came to."""

    @classmethod
    def of(cls, verdict: Any) -> "Calm":
        findings = verdict["findings"]

        def named(result: str) -> list[str]:
            return [f"{e['variant']}, {e['check']}: {e['summary']}" for e in findings if e["result"] == result]

        figures = [each for each in findings if each["value"] is not None and each["limit"]]
        nearest = {
            check: max((each["value"] / each["limit"] for each in figures if each["check"] == check), default=0.0)
            for check in VALUE_CHECKS
        }
        decided = {each["variant"] for each in findings if each["check"] == "gradients" and each["value"] is not None}
        return cls(len(decided), named("violated"), named("inconclusive"), nearest)
