"""Times a script's launch while its values are recorded, beside a launch of the same script that records none."""

import json
from pathlib import Path
from statistics import median

from benchmarks.speed.timing import REPRO, against, timed
from benchmarks.tables import heading, row
from repro.protocol import records
from repro.registry.checks import COMPLETES

SCRIPT, MOST_RATIO = Path(__file__).resolve().with_name("language_model.py"), 1.25
ARGUMENTS = {
    "0.2 million parameters, 100 steps of 1,024 tokens": "--width 64 --layers 2 --batch 8 --steps 100",
    "20 million parameters, 10 steps of 1,024 tokens": "--width 512 --layers 6 --batch 8 --steps 10",
    "20 million parameters, 20 steps of 128 tokens": "--width 512 --layers 6 --batch 1 --steps 20",
}


def launch_seconds(folder: Path, arguments: str, check: str) -> float:
    """Run the script for one check, and return the time of its launch, from the start of Python to its exit."""
    script = {"file": str(SCRIPT), "args": arguments.split()}
    case = {"title": "Recording", "stack": "2026-07", "variants": {"timed": {"script": script}}, "invariants": [check]}
    (file := folder.with_suffix(".json")).write_text(json.dumps(case))
    timed(REPRO, "run", file, "--scale=cpu", f"--out={folder}")
    (launch,) = folder.glob(f"records/*/values/{records.LAUNCH}")
    is_recorded = any(launch.parent.rglob(records.OBSERVED))
    assert is_recorded == (check != COMPLETES.name), "one launch must record the values, and the other must not"
    return float(json.loads(launch.read_text())["seconds"])


def measure(folder: Path, rounds: int) -> bool:
    """Print the table, and return whether the target is met."""
    heading("Script", "Not recorded", "Recorded", "Ratio")
    ratios = []
    for index, (name, arguments) in enumerate(ARGUMENTS.items()):
        seconds: dict[str, list[float]] = {COMPLETES.name: [], "finite": []}
        for number in range(rounds):
            for check, times in seconds.items():
                times.append(launch_seconds(folder / f"recording-{index}-{check}-{number}", arguments, check))
        plain, recorded = map(median, seconds.values())
        ratios.append(recorded / plain)
        row(name, f"{plain:.1f} s", f"{recorded:.1f} s", f"{ratios[-1]:.2f}")
    met = max(ratios) <= MOST_RATIO
    print(f"\nThe largest ratio is {max(ratios):.2f}. {against(met, f'At most {MOST_RATIO}')}")
    return met
