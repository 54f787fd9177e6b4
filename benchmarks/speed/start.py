"""Times the commands that should answer at once against a bare interpreter, and what make adds to a run."""

import sys
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.speed.timing import REPRO, against, timed
from benchmarks.tables import heading, row

TIMES, SECONDS, MAKE_SECONDS = 10, 0.4, 1.0
COMMANDS = ["--help", "list", "validate thunder-866", "validate thunder-1176"]
_REPEATS = 7


def measure(folder: Path, rounds: int) -> bool:
    """Print the table, and return whether the targets are met.

    The commands take turns, so that a change in the machine's speed affects them all alike.
    """
    times: dict[str, list[float]] = {}
    outs = (folder / f"start-{number}" for number in count())
    for _ in range(_REPEATS * rounds):
        times.setdefault("python", []).append(timed(sys.executable, "-c", "pass").seconds)
        for command in COMMANDS:
            times.setdefault(command, []).append(timed(REPRO, *command.split()).seconds)
        # CPU ranks cannot decide this case, so the run ends at once and its own noise does not drown make's part.
        direct = timed(REPRO, "run", "thunder-1176", "--scale=cpu", "--out", next(outs), code=3)
        made = timed("make", "repro", "CASE=thunder-1176", "SCALE=cpu", f"ARGS=--out {next(outs)}", code=2)
        assert "INCONCLUSIVE" in made.output
        times.setdefault("make", []).append(made.seconds - direct.seconds)
    medians = {name: median(seconds) for name, seconds in times.items()}
    limit = max(TIMES * medians["python"], SECONDS)
    heading("Command", "Median", "Times a bare start", "Target")
    row("`python -c pass`", f"{medians['python']:.3f} s", 1, "")
    for command in COMMANDS:
        target = against(medians[command] <= limit, f"{limit:.2f} s")
        row(f"`repro {command}`", f"{medians[command]:.2f} s", f"{medians[command] / medians['python']:.0f}", target)
    row(
        "`make repro`, less `repro run`", f"{medians['make']:.2f} s", "", against(medians["make"] < MAKE_SECONDS, "1 s")
    )
    return medians["make"] < MAKE_SECONDS and all(medians[command] <= limit for command in COMMANDS)
