""".venv/bin/python -m benchmarks.virtual_gpu.speed [FOLDER]

Times `make repro CASE=thunder-1176` on the virtual GPU, and exits 1 if a target is missed. Run it on an idle machine
that has the case's stack installed. The run's records go into FOLDER if one is given.
"""

import shlex
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.speed.timing import ROOT, against
from benchmarks.tables import heading, row

_CLAIMS_SECONDS, _WHOLE_SECONDS, _HOST_BYTES = 180, 900, 6e9
_SAMPLE_SECONDS = 0.5


def _resident_bytes(root: psutil.Process) -> int:
    """Return the resident memory of a process and its descendants. A library that two of them map counts twice."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def measure(folder: Path) -> bool:
    """Run the case into the folder, print its times and host memory, and return whether all targets are met."""
    command = ["make", "repro", "CASE=thunder-1176", "SCALE=virtual-gpu", f"ARGS=--out {shlex.quote(str(folder))}"]
    began, claims_seconds, samples = time.perf_counter(), float("inf"), [0]
    with psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as run:

        def sample() -> None:
            while run.is_running():
                samples.append(_resident_bytes(run))
                time.sleep(_SAMPLE_SECONDS)

        threading.Thread(target=sample, daemon=True).start()
        for line in run.stderr:
            seconds = time.perf_counter() - began
            print(f"{seconds:4.0f} s  {line}", end="", file=sys.stderr)
            if "the report is reproduced" in line:
                claims_seconds = seconds
    whole_seconds = time.perf_counter() - began
    if run.returncode:
        sys.exit(f"The case exited with code {run.returncode}.")
    met = [claims_seconds <= _CLAIMS_SECONDS, whole_seconds <= _WHOLE_SECONDS, max(samples) < _HOST_BYTES]
    heading("`thunder-1176`", "Measured", "Target")
    row("Until the claims are decided", f"{claims_seconds:.0f} s", against(met[0], f"{_CLAIMS_SECONDS} s"))
    row("The whole case", f"{whole_seconds:.0f} s", against(met[1], f"{_WHOLE_SECONDS} s"))
    row("Host memory", f"{max(samples) / 1e9:.1f} GB", against(met[2], f"{_HOST_BYTES / 1e9:.0f} GB"))
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="repro-speed-") as scratch:
        sys.exit(not measure(Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()))
