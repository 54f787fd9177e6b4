""".venv/bin/python -m benchmarks.speed [verdict] [start] [judge] [large] [script] [recording] [--rounds N]

Prints Markdown tables, and exits 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import judge, large, recording, script, start, verdict

PARTS = {
    "verdict": verdict.measure,
    "start": start.measure,
    "judge": judge.measure,
    "large": large.measure,
    "script": script.measure,
    "recording": recording.measure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS) or arguments.rounds < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and there is at least one round")
    with tempfile.TemporaryDirectory(prefix="repro-speed-") as folder:
        met = [PARTS[part](Path(folder), arguments.rounds) for part in arguments.parts]
    sys.exit(not all(met))
