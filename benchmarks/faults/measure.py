"""Runs the benchmark's cases through `repro`, and reads what their verdicts say."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.kinds import KINDS, case_of
from repro.protocol.records import Stage
from repro.registry.checks import CHECKS
from repro.results.history import HistoryRow
from repro.results.reader import LaunchRecords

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
            for job in Path(name, "records", reference["variant"]).glob("*/job.json"):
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
    needed_float32: bool
    """Whether only the repetition in float32 caught it."""
    coverage: dict[str, Any]
    """If the verdict is a pass, the coverage of each comparison by check. It is empty for any other verdict."""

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
        needed_float32 = caught and all(finding["role"] == "float32" for finding in violations)
        findings = verdict["findings"] if verdict["status"] == "not_reproduced" else []
        coverage = {row["check"]: row["coverage"] for row in findings if row["role"] == "main" and row["coverage"]}
        return cls(caught, localised, cause.get("summary", verdict["reason"]), needed_float32, coverage)


def planted(
    folder: Path, names: list[str], dtype: str, seed: int, architecture: str = "litgpt"
) -> dict[str, FaultOutcome]:
    """Run the named faults, and judge each alone against the healthy variant."""
    outcomes: dict[str, FaultOutcome] = {}
    for tied in sorted({KINDS[name].tied for name in names}):
        variants = {name: KINDS[name].variant(architecture=architecture) for name in names if KINDS[name].tied == tied}
        run = _run_of(folder, architecture, dtype, tied)
        verdict_of(run, case_of(variants, dtype, seed, tied, architecture))
        outcomes |= {name: FaultOutcome.of(rejudged(run, name), name) for name in variants}
    return outcomes


def _run_of(folder: Path, architecture: str, dtype: str, tied: bool) -> Path:
    return folder / f"faults-{architecture}-{dtype}{'-tied' if tied else ''}"


def true_errors(folder: Path, architecture: str, name: str) -> dict[str, float]:
    """Return, by check, the largest relative error that a fault makes in float32, where rounding hardly adds to it.

    This reads the records as the product does, but applies none of its limits.
    """
    run = _run_of(folder, architecture, "float32", KINDS[name].tied) / "records"
    faulty, healthy = (LaunchRecords(variant, run / variant / "values").main for variant in (name, "healthy"))
    steps = healthy.history.steps

    def largest(stage: Stage, at: list[int]) -> float:
        errors = []
        for step in at:
            gradients = healthy.history.at(step, "gradients").items()
            typical = healthy.history.typical_element(step, "gradients")
            # A gradient that is truly zero, and the update that Adam makes of it, are all rounding error.
            real = [tensor for tensor, row in gradients if row.norm > 1e-4 * typical * row.entry.elements**0.5]
            for tensor in real:
                rows = (side.history.row(step, stage, tensor) for side in (faulty, healthy))
                errors.append(HistoryRow.distance(*rows) / healthy.history.size(step, stage, tensor))
        return max(errors)

    loss = max(abs(actual / expected - 1) for actual, expected in zip(faulty.losses, healthy.losses, strict=True))
    gradients = largest("gradients", list(range(1, steps + 1)))
    return {"loss": loss, "gradients": gradients, "weights": largest("update", [steps])}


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
    """What the verdict made of one healthy case. Each list has a line for each variant that it applies to."""

    comparisons: int
    alarms: list[str]
    undecided: list[str]
    """The variants with a check that neither their own dtype nor float32 could decide."""
    in_float32: list[str]
    """The variants that were also trained in float32."""
    partial: list[str]
    """The variants with a pass that, in neither dtype, covers every step."""
    nearest: dict[str, float]
    """By check, the largest fraction of its limit that any error reached."""

    @classmethod
    def of(cls, verdict: Any, steps: int) -> "HealthyOutcome":
        """Read the verdict on a healthy case of that many steps."""
        by_check = defaultdict(list)
        for finding in verdict["findings"]:
            by_check[finding["variant"], finding["check"]].append(finding)

        def variants_where(applies: Callable[[list[Any]], bool]) -> list[str]:
            lines = {
                key[0]: f"{', '.join(key)}: {rows[-1]['summary']}" for key, rows in by_check.items() if applies(rows)
            }
            return list(lines.values())

        def is_partial(rows: list[Any]) -> bool:
            return 0 < max(row["coverage"]["steps"][1] if row["coverage"] else 0 for row in rows) < steps

        judged = [row for row in verdict["findings"] if row["value"] is not None and row["limit"]]
        fractions = {
            check: [row["value"] / row["limit"] for row in judged if row["check"] == check] for check in VALUE_CHECKS
        }
        return cls(
            comparisons=len({variant for variant, check in by_check if check in VALUE_CHECKS}),
            alarms=variants_where(lambda rows: any(row["result"] == "violated" for row in rows)),
            undecided=variants_where(lambda rows: all(row["result"] == "inconclusive" for row in rows)),
            in_float32=variants_where(lambda rows: rows[-1]["role"] == "float32"),
            partial=variants_where(is_partial),
            nearest={check: max(shares, default=0.0) for check, shares in fractions.items()},
        )
