""".venv/bin/python -m benchmarks.faults FOLDER --seed N [--only faults|healthy|smallest]

Prints Markdown tables. Runs that FOLDER already holds for that seed are judged again and not repeated.
"""

import argparse
from pathlib import Path

from benchmarks.faults.healthy import DTYPES, healthy_cases
from benchmarks.faults.kinds import KINDS, SWEEPS, SWEPT
from benchmarks.faults.measure import (
    VALUE_CHECKS,
    FaultOutcome,
    HealthyOutcome,
    planted,
    rejudged,
    smallest,
    verdict_of,
)
from benchmarks.tables import heading, row


def _word(outcome: FaultOutcome) -> str:
    return "localised" if outcome.localised else "caught" if outcome.caught else "missed"


def faults(folder: Path, seed: int) -> None:
    """Print which of the planted faults are caught, and which are traced to the right step and tensor."""
    outcomes = {dtype: planted(folder, list(KINDS), dtype, seed) for dtype in DTYPES}
    heading("Fault", "Wrapper", "Planted at", *DTYPES)
    for name, kind in KINDS.items():
        where = f"step {kind.step}, {kind.cause}" + (f", `{kind.tensor}`" if kind.tensor else "")
        row(name.replace("_", " "), kind.wrapper, where, *(_word(outcomes[dtype][name]) for dtype in DTYPES))
    for dtype, by_fault in outcomes.items():
        caught = sum(outcome.caught for outcome in by_fault.values())
        localised = sum(outcome.localised for outcome in by_fault.values())
        print(f"\n{dtype}: {caught} of {len(by_fault)} caught, {localised} with the right step and tensor")
        for name, outcome in by_fault.items():
            print(f"- {name}, {_word(outcome)}: {outcome.cause}")


def healthy(folder: Path, seed: int) -> None:
    """Print the false alarms on healthy cases, and how near their errors came to the limits."""
    heading("Case", "Steps", "Limits", "Comparisons", "Alarms", "Undecided", *VALUE_CHECKS)
    lines, comparisons, alarms = [], 0, 0
    for name, case in healthy_cases(seed):
        outcomes = {"calibrated": HealthyOutcome.of(verdict_of(folder / name, case))}
        if "model" in case:
            outcomes["default"] = HealthyOutcome.of(rejudged(folder / name, calibrated=False))
        for limits, outcome in outcomes.items():
            counts = (outcome.comparisons, len(outcome.alarms), len(outcome.undecided))
            fractions = (f"{outcome.nearest[check]:.2f}" for check in VALUE_CHECKS)
            row(name, case["flags"]["max_iters"], limits, *counts, *fractions)
            lines += [f"- {name}, {limits}, {summary}" for summary in outcome.alarms + outcome.undecided]
        comparisons += outcomes["calibrated"].comparisons
        alarms += len(outcomes["calibrated"].alarms)
    print(f"\n{comparisons} comparisons, {alarms} alarms. The last columns are fractions of the limit.")
    print(*lines, sep="\n")


def sweep(folder: Path, seed: int) -> None:
    """Print the smallest relative error of each kind that is caught."""
    heading("Smallest error caught", *DTYPES)
    for kind in SWEPT:
        row(kind.replace("_", " "), *(smallest(folder, kind, SWEEPS[dtype], dtype, seed) for dtype in DTYPES))


PARTS = {"faults": faults, "healthy": healthy, "smallest": sweep}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--only", choices=PARTS, action="append")
    arguments = parser.parse_args()
    for part in arguments.only or PARTS:
        PARTS[part](arguments.folder.resolve() / f"seed-{arguments.seed}", arguments.seed)
