""".venv/bin/python -m benchmarks.faults FOLDER --seed N [--only faults|healthy|smallest]

Prints Markdown tables. Runs that FOLDER already holds for that seed are judged again and not repeated.
"""

import argparse
from pathlib import Path

from benchmarks.faults.healthy import DTYPES, healthy_cases
from benchmarks.faults.kinds import KINDS, SWEEPS, SWEPT
from benchmarks.faults.measure import VALUE_CHECKS, Calm, Outcome, planted, rejudged, smallest, verdict_of
from benchmarks.tables import heading, row


def _word(outcome: Outcome) -> str:
    return "placed" if outcome.placed else "caught" if outcome.caught else "missed"


def faults(folder: Path, seed: int) -> None:
    outcomes = {dtype: planted(folder, list(KINDS), dtype, seed) for dtype in DTYPES}
    heading("Fault", "Wrapper", "Planted at", *DTYPES)
    for name, kind in KINDS.items():
        where = f"step {kind.step}, {kind.cause}" + f", `{kind.tensor}`" * bool(kind.tensor)
        row(name.replace("_", " "), kind.wrapper, where, *(_word(outcomes[dtype][name]) for dtype in DTYPES))
    for dtype, found in outcomes.items():
        caught, placed = sum(each.caught for each in found.values()), sum(each.placed for each in found.values())
        print(f"\n{dtype}: {caught} of {len(found)} caught, {placed} with the right step and tensor")
        for name, each in found.items():
            print(f"- {name}, {_word(each)}: {each.cause}")


def healthy(folder: Path, seed: int) -> None:
    heading("Case", "Steps", "Limits", "Comparisons", "Alarms", "Undecided", *VALUE_CHECKS)
    lines, comparisons, alarms = [], 0, 0
    for name, case in healthy_cases(seed):
        found = {"calibrated": Calm.of(verdict_of(folder / name, case))}
        if "model" in case:
            found["default"] = Calm.of(rejudged(folder / name, calibrated=False))
        for limits, calm in found.items():
            shares = (f"{calm.nearest[check]:.2f}" for check in VALUE_CHECKS)
            row(
                name,
                case["flags"]["max_iters"],
                limits,
                calm.comparisons,
                len(calm.alarms),
                len(calm.undecided),
                *shares,
            )
            lines += [f"- {name}, {limits}, {each}" for each in calm.alarms + calm.undecided]
        comparisons, alarms = comparisons + found["calibrated"].comparisons, alarms + len(found["calibrated"].alarms)
    print(f"\n{comparisons} comparisons, {alarms} alarms. The last columns are shares of the limit.", *lines, sep="\n")


def sweep(folder: Path, seed: int) -> None:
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
