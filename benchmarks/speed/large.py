"""Trains a model of 20 million parameters, and measures its records and the memory that judging them takes."""

import json
from pathlib import Path

from benchmarks.speed.judge import MOST_BYTES
from benchmarks.speed.timing import REPRO, against, timed
from benchmarks.tables import heading, row

CASE = {
    "title": "Twenty million parameters",
    "stack": "2026-07",
    "workload": str(Path(__file__).resolve().with_name("wide_model.py")),
    "gpus_per_node": 2,
    "flags": {"max_iters": 5, "distributed_mode": "ddp"},
    "variants": {"first": {}, "second": {}},
    "invariants": ["loss", "gradients", "weights"],
}


def measure(folder: Path, rounds: int) -> bool:
    """Print the table, and return whether the target is met."""
    (case := folder / "large.json").write_text(json.dumps(CASE))
    timed(REPRO, "run", case, "--scale=cpu", f"--out={folder / 'large'}")
    judged = [timed(REPRO, "judge", folder / "large", "--json") for _ in range(rounds)]
    assert '"limit_from": "calibration"' in judged[0].output, "the calibration's records must be judged too"
    size = sum(path.stat().st_size for path in (folder / "large" / "records").rglob("*") if path.is_file())
    seconds, peak = min(timing.seconds for timing in judged), max(timing.peak_bytes for timing in judged)
    heading("Records", "`repro judge`", "Peak memory")
    row(f"{size / 1e6:.0f} MB", f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB")
    print(f"\nMemory {against(peak < MOST_BYTES, 'under 1 GB')}")
    return peak < MOST_BYTES
