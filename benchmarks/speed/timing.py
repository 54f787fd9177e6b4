"""Times a whole command, as its user waits for it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REPRO = Path(sys.executable).with_name("repro")
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


@dataclass(frozen=True)
class Timed:
    """The wall time, peak memory and standard output of one command."""

    seconds: float
    peak_bytes: int
    output: str


def timed(*command: object, code: int = 0) -> Timed:
    """Run and time a command. Exit if its exit code is not `code`, because its time then means nothing."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=_ENVIRONMENT, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != code:
            sys.exit(f"{command} ended with {process.returncode}:\n{output.read()}{errors.read()}")
        return Timed(seconds, usage.ru_maxrss * 1024, output.read())


def assert_controls_held(verdict_json: str) -> None:
    """Check that a timed verdict did the whole work, which includes comparing the controls under calibrated limits."""
    controls = [finding for finding in json.loads(verdict_json)["findings"] if finding["role"] == "control"]
    assert {(finding["result"], finding["limit_from"]) for finding in controls} == {("held", "calibration")}


def against(met: bool, target: str) -> str:
    """Return a target with whether it was met, for a table."""
    return f"{target}: {'met' if met else 'MISSED'}"
