"""python -m benchmarks.virtual_gpu.accuracy FOLDER --gpu H100 [--jobs N] [CELL...]

Measures the peak memory of each cell of accuracy.yaml on a real GPU and on the virtual one, both with this
interpreter's packages. Run it on a machine that has the GPU which `--gpu` names. It prints a Markdown table, and exits
1 if a cell has no figure or deviates by more than the stated accuracy. A run that FOLDER already has is not repeated.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from benchmarks.speed.timing import ROOT
from benchmarks.tables import heading, row
from repro.analysis.peak import ACCURACY

_CASE = Path(__file__).with_suffix(".yaml")


def _peak_bytes(cell: str, scale: str, gpu: str, folder: Path) -> int | str:
    """Return the cell's allocated bytes at that scale, or the reason why there is no figure."""
    out = folder / scale / cell
    if not out.exists():
        options = ["--cell", cell, "--scale", scale, "--gpu", gpu, "--site", str(ROOT / "sites" / "current.yaml")]
        subprocess.run([sys.executable, "-m", "repro", "run", _CASE, *options, "--out", out], stdout=subprocess.DEVNULL)
    if not (out / "verdict.json").exists():
        return "it did not run"
    verdict = json.loads((out / "verdict.json").read_text(encoding="utf-8"))
    completes = verdict["findings"][0]
    if completes["result"] != "held":
        return str(completes["summary"])
    return int(verdict["memory"][0]["peak"]["allocated"])


def compare(cells: list[str], gpu: str, folder: Path, jobs: int) -> bool:
    """Print the real and the virtual peak of each cell, and return whether all are within the stated accuracy."""
    with ThreadPoolExecutor(jobs) as on_gpu, ThreadPoolExecutor(jobs) as on_cpu:
        real_peaks = on_gpu.map(lambda cell: _peak_bytes(cell, "one-gpu", gpu, folder), cells)
        virtual_peaks = on_cpu.map(lambda cell: _peak_bytes(cell, "virtual-gpu", gpu, folder), cells)
        heading("Cell", "Real, bytes", "Virtual, bytes", "Deviation")
        is_accurate = []
        for cell, real, virtual in zip(cells, real_peaks, virtual_peaks, strict=True):
            if isinstance(real, str) or isinstance(virtual, str):
                row(f"`{cell}`", real, virtual, "")
                is_accurate.append(False)
            else:
                row(f"`{cell}`", f"{real:,}", f"{virtual:,}", f"{virtual / real - 1:+.3%}")
                is_accurate.append(abs(virtual / real - 1) <= ACCURACY)
    return all(is_accurate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cells", nargs="*", default=list(yaml.safe_load(_CASE.read_text(encoding="utf-8"))["matrix"]))
    parser.add_argument("--gpu", required=True)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    sys.exit(not compare(arguments.cells, arguments.gpu, arguments.folder, arguments.jobs))
