""".venv/bin/python -m benchmarks.faults FOLDER --seed N [--only faults|healthy|smallest]

Prints Markdown tables. Runs that FOLDER already holds for that seed are judged again and not repeated.
"""

import argparse
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

from benchmarks.faults.healthy import DTYPES, healthy_cases
from benchmarks.faults.kinds import ARCHITECTURES, KINDS, SWEEPS, SWEPT, kinds_for
from benchmarks.faults.measure import (
    VALUE_CHECKS,
    FaultOutcome,
    HealthyOutcome,
    planted,
    rejudged,
    smallest,
    true_errors,
    verdict_of,
)
from benchmarks.tables import heading, row


def _word(outcome: FaultOutcome, architecture: str) -> str:
    if not outcome.caught:
        return "missed" if outcome.coverage else "undecided"
    word = "localised" if outcome.localised and architecture == ARCHITECTURES[0] else "caught"
    return f"{word} in float32" if outcome.needed_float32 else word


def faults(folder: Path, seed: int) -> None:
    """Print which of the planted faults are caught, and how large the others are beside what their passes cover."""
    runs = list(product(ARCHITECTURES, DTYPES))
    outcomes = {(model, dtype): planted(folder, kinds_for(model), dtype, seed, model) for model, dtype in runs}
    heading("Fault", "Wrapper", *(" ".join(run) for run in runs))
    for name, kind in KINDS.items():
        words = (_word(outcomes[run][name], run[0]) if name in outcomes[run] else "" for run in runs)
        row(name.replace("_", " "), kind.wrapper, *words)
    for (model, dtype), by_fault in outcomes.items():
        print(f"\n{model}, {dtype}: {dict(Counter(_word(outcome, model) for outcome in by_fault.values()))}")
        for name, outcome in by_fault.items():
            if outcome.coverage:
                errors = true_errors(folder, model, name)
                smallest = {
                    check: outcome.coverage[check]["smallest_error"] for check in errors if check in outcome.coverage
                }
                sizes = "; ".join(f"{check} {errors[check]:.2g} against {smallest[check]:.2g}" for check in smallest)
                place = "INSIDE" if any(errors[check] >= smallest[check] for check in smallest) else "outside"
                print(f"- {name} passes, and lies {place} the stated coverage: {sizes}")
            elif not outcome.caught:
                print(f"- {name}: {outcome.cause}")


def healthy(folder: Path, seed: int) -> None:
    """Print the false alarms on healthy cases, and how near their errors came to the limits."""
    columns = ("Comparisons", "Alarms", "Undecided", "Also in float32", "Not every step")
    heading("Case", "Steps", "Limits", *columns, *VALUE_CHECKS)
    lines: list[str] = []
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for name, case in healthy_cases(seed):
        steps = case["flags"]["max_iters"]
        verdicts = {"calibrated": verdict_of(folder / name, case), "default": rejudged(folder / name, calibrated=False)}
        for limits, verdict in verdicts.items():
            outcome = HealthyOutcome.of(verdict, steps)
            lists = (outcome.alarms, outcome.undecided, outcome.in_float32, outcome.partial)
            counts = dict(zip(columns, (outcome.comparisons, *map(len, lists)), strict=True))
            row(name, steps, limits, *counts.values(), *(f"{outcome.nearest[check]:.2f}" for check in VALUE_CHECKS))
            shown = outcome.alarms + (outcome.undecided if limits == "calibrated" else [])
            lines += [f"- {name}, {limits}, {summary}" for summary in shown]
            totals[f"{'own' if 'env' not in case else 'published'}, {case['dtype']}, {limits}"].update(counts)
    print("\nThe last columns are fractions of the limit.", *lines, sep="\n")
    print(*(f"{group}: {dict(counts)}" for group, counts in sorted(totals.items())), sep="\n")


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
