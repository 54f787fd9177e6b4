"""Measures how the time and memory of `repro judge` grow with the ranks and the steps."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.speed.timing import REPRO, against, assert_controls_held, timed
from benchmarks.tables import heading, row

SIZES = [(8, 10), (64, 10), (320, 10), (640, 10), (64, 500), (64, 2000), (640, 100)]
SERIES = {"ranks": [(8, 10), (320, 10), (640, 10)], "steps": [(64, 10), (64, 500), (64, 2000)]}
"""The sizes whose times give the slopes. They lie seconds apart, since a difference of short times is mostly noise."""
MOST_BYTES = 10**9
_NOISE = 1.25
"""Growth counts as linear if the cost of one more rank or step rises by no more than this factor."""


def measure(folder: Path, rounds: int) -> bool:
    """Print the table, and return whether the targets are met."""
    heading("Ranks", "Steps", "`repro judge`", "Peak memory", "`repro report --format html`", "Peak memory")
    seconds, peaks = {}, []
    for size in SIZES:
        with ProcessPoolExecutor(1) as apart:  # A child's peak counts what its parent held when it forked.
            apart.submit(_write, folder / "made-up", *size).result()
        judged = [timed(REPRO, "judge", folder / "made-up", "--json") for _ in range(rounds)]
        drawn = timed(REPRO, "report", folder / "made-up", "--format=html")
        shutil.rmtree(folder / "made-up")
        assert_controls_held(judged[0].output)
        seconds[size] = min(timing.seconds for timing in judged)
        peaks += [max(timing.peak_bytes for timing in judged), drawn.peak_bytes]
        row(*size, f"{seconds[size]:.1f} s", _mb(peaks[-2]), f"{drawn.seconds:.1f} s", _mb(peaks[-1]))
    met = [max(peaks) < MOST_BYTES]
    print(f"\nMemory {against(met[0], 'under 1 GB')}")
    for axis, name in enumerate(("ranks", "steps")):
        middle = SERIES[name][1]
        slopes = [(seconds[high] - seconds[low]) / (high[axis] - low[axis]) for low, high in pairwise(SERIES[name])]
        met.append(slopes[1] <= _NOISE * slopes[0])
        costs = f"{slopes[0] * 1000:.1f} ms up to {middle[axis]}, then {slopes[1] * 1000:.1f} ms"
        print(f"Each further one of the {name} takes {costs}; {against(met[-1], 'linear')}")
    return all(met)


def _write(folder: Path, ranks: int, steps: int) -> None:
    from benchmarks.speed.records import write_run

    write_run(folder, ranks, steps)


def _mb(size: int) -> str:
    return f"{size / 1e6:.0f} MB"
