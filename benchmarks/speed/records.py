"""Writes a run folder of any size without training: two FSDP variants with controls and calibration.

The values are made up. The variants have the 227 tensors of Llama-3-8B at their full shapes and, like those of
thunder-866, differ only in their initial weights.
"""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from repro.launch.machine import Machine
from repro.protocol import records
from repro.protocol.io import to_jsonable, write_json, write_text
from repro.protocol.job import Job, PassName
from repro.protocol.shards import ShardLocation, ShardSpec
from repro.protocol.sketches import ShardSketch, StepSketches
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.worker.capture.aggregate import write_history, write_indexed_arrays

_BLOCK = {"norm_1": (4096,), "attn.attn": (6144, 4096), "attn.proj": (4096, 4096), "norm_2": (4096,)}
_BLOCK |= {"mlp.fc_1": (14336, 4096), "mlp.fc_2": (14336, 4096), "mlp.proj": (4096, 14336)}
SHAPES: dict[str, tuple[int, ...]] = {"lm_head.weight": (128256, 4096), "transformer.wte.weight": (128256, 4096)}
SHAPES |= {f"transformer.h.{n}.{name}.weight": shape for n in range(32) for name, shape in _BLOCK.items()}
SHAPES |= {"transformer.ln_f.weight": (4096,)}
_SIZES: dict[records.Snapshot, float] = {"start": 0.02, "gradients": 1e-3, "end": 0.02, "gradient_rms": 1e-3}


def write_run(folder: Path, ranks: int, steps: int) -> None:
    """Write the run folder for this many ranks and steps."""
    case = {
        "title": "Made-up records",
        "stack": "2024-07",
        "model": "Llama-3-8B",
        "nodes": ranks // 8,
        "start": "own",
        "flags": {"distributed_mode": "fsdp", "max_iters": steps},
        "variants": {"eager": {}, "thunder": {"flags": {"compile": "thunder"}}},
        "invariants": ["local_shapes", "weight_shapes", "weights", "gradients", "loss", "finite"],
        "bug": {"violates": ["weights"]},
    }
    write_text(folder / layout.CASE, yaml.safe_dump(case, sort_keys=False))
    plan = make_plan(RunOptions(str(folder / layout.CASE), "full"), Machine(ranks, 10**15, 80 * 10**9))
    layout.write_run_file(folder, plan.run_spec(), describe(plan), plan.options)
    for number, planned in enumerate(plan.variants):
        launch, job = folder / layout.RECORDS / planned.variant.label / "values", planned.launches[0].job
        write_json(launch / records.JOB, job)
        write_json(launch / records.LAUNCH, records.LaunchRecord("exited", code=0))
        _write_pass(launch, job, "main", seed=number)
        if number:
            _write_pass(launch, job, "control", seed=0)
            continue
        _write_pass(launch, job, "main-precise", seed=0)
        write_json(launch / "rank-0" / "main-precise" / records.CALIBRATION, records.CalibrationRecord("float32"))
        for rank in launch.glob("rank-*"):
            for name in ("main", "main-precise"):
                shutil.copytree(rank / name, rank / name.replace("main", "control"), copy_function=os.link)


def _write_pass(launch: Path, job: Job, name: PassName, seed: int) -> None:
    first, steps = records.rank_folder(launch, 0) / name, range(1, job.training.steps + 1)
    for rank in range(job.ranks):
        pass_folder = records.rank_folder(launch, rank) / name
        lines = (
            f'{{"step": {n}, "loss": {5 + seed + 1 / n}, "samples": ["{n}-{rank}"], "seconds": 1}}\n' for n in steps
        )
        write_text(pass_folder / records.STEPS, "".join(lines))
        write_json(pass_folder / records.SUMMARY, records.PassSummary(["torch"] if job.uses_thunder else [], 0, []))
    holders, limit = 1 if name.endswith("precise") else job.ranks, (job.pooled_samples or 0) // len(SHAPES)
    shards = [{rank: _flat_shard(tensor, rank, holders, limit) for rank in range(holders)} for tensor in SHAPES]
    shards_json = to_jsonable(shards)
    for kind, (snapshot, size) in enumerate(_SIZES.items()):
        random = np.random.default_rng([seed, kind])
        values = np.abs(random.normal(0, size, sum(by_rank[0].sample_size for by_rank in shards)))
        rows = sum(records.sketch_rows(snapshot, by_rank[0]) for by_rank in shards)
        sketches = random.normal(0, size, (rows, records.BUCKETS))
        totals = to_jsonable([records.Totals(seed * 10 + kind, 1.0, 1.0, 1.0)])
        index = [{"pieces": by_rank, "copies": totals} for by_rank in shards_json]
        write_indexed_arrays(first / f"{snapshot}{records.POOLED}", index, values=values, sketches=sketches)
    no_sketches = np.zeros((0, records.BUCKETS))
    write_indexed_arrays(first / f"buffers{records.POOLED}", [], values=np.zeros(0), sketches=no_sketches)
    write_history(first, _history(min(len(steps), job.history_rows // (2 * len(SHAPES))), seed))


def _flat_shard(name: str, rank: int, ranks: int, limit: int) -> ShardSpec:
    elements = math.prod(SHAPES[name])
    held = range(elements)[rank * math.ceil(elements / ranks) :][: math.ceil(elements / ranks)]
    return ShardSpec.at(ShardLocation("flat", 0, held.start), name, SHAPES[name], "bfloat16", (len(held),), limit)


def _history(steps: int, seed: int) -> Iterator[list[StepSketches]]:
    random = np.random.default_rng(seed)
    for step in range(steps + 1):
        stages: list[records.Stage] = ["gradients", "update"] if step else ["update"]
        keys = [(stage, name) for stage in stages for name in SHAPES]
        yield [{key: ShardSketch(0, math.prod(SHAPES[key[1]]), random.normal(0, 1, records.BUCKETS)) for key in keys}]
