"""Records of a made-up training, in any layout, for testing the judge on its own."""

import json
import math
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from repro.launch.machine import Machine
from repro.protocol import records
from repro.protocol.io import append_json, to_jsonable, write_json
from repro.protocol.job import Job
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.options import RunOptions
from repro.run.plan import make_plan
from repro.verdict.judge import judge
from repro.worker.probes.history_pool import Share, write_history
from repro.worker.probes.pool import Part, write_pooled
from repro.worker.probes.sketch import Trained, sketch_of, sums_of
from tests.support import write_case

SHAPES = {"head.weight": (9, 8), "norm.weight": (8,)}
GPUS = Machine(gpus=8, memory_bytes=10**12, gpu_bytes=85 * 10**9)
ONE_GPU = Machine(gpus=1, memory_bytes=10**11, gpu_bytes=85 * 10**9)
LAPTOP = Machine(gpus=0, memory_bytes=16 * 10**9, spare_bytes=8 * 10**9)


def tensors(seed, scale):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(0, scale, shape) for name, shape in SHAPES.items()}


@dataclass
class Training:
    layout: str = "flat"
    start: dict = field(default_factory=lambda: tensors(1, 0.02))
    update: dict = field(default_factory=lambda: tensors(2, 0.005))
    gradients: dict = field(default_factory=lambda: tensors(3, 1))
    buffers: dict = field(default_factory=lambda: {"cos": np.ones(4)})
    losses: list = field(default_factory=lambda: [5.5, 5.4, 5.3])
    data: str = "tokens"
    missing: list = field(default_factory=list)
    end_by_rank: dict = field(default_factory=dict)
    later_gradients: dict = field(default_factory=dict)
    """By step, in place of `gradients`."""
    precise: "Training | None" = None
    """Its repetition in a higher precision."""
    traits: dict = field(default_factory=dict)
    """Of that calibration."""
    limit: int = 10**9
    """Of a tensor's sample, where the job pools its snapshots."""


def cut(name, tensor, layout, rank, ranks, limit=10**9):
    """A rank's piece and its recorded values, worked out without the product's help."""
    flat, row = tensor.reshape(-1), math.prod(tensor.shape[1:])
    share = {"whole": flat.size, "flat": math.ceil(flat.size / ranks)}.get(layout, math.ceil(len(tensor) / ranks) * row)
    offset = 0 if layout == "whole" else min(rank * share, flat.size)
    count = min(share, flat.size - offset)
    rows = {"rows": share // row, "dtensor": count // row, "whole": len(tensor)}
    local_shape = (count,) if layout == "flat" else (rows[layout], *tensor.shape[1:])
    stride = records.sample_stride(flat.size, limit)
    replica = rank if layout == "whole" else 0
    piece = records.ShardSpec(name, tensor.shape, "bfloat16", layout, local_shape, replica, offset, count, stride)
    indices = np.arange(offset, offset + count)
    return piece, flat[indices[indices % stride == 0]].astype(np.float32)


def part_of(name, tensor, layout, rank, ranks, limit, training=None):
    """What a rank sends to be pooled. With `training`, `tensor` is where that ended."""
    piece, sample = cut(name, tensor, layout, rank, ranks, limit)

    def own(whole):
        return whole.astype(np.float32).reshape(-1)[piece.offset : piece.offset + piece.count]

    squares = training and training.gradients.get(name, 0 * tensor) ** 2
    trained = training and Trained(own(training.start[name]), own(squares), squares.mean())
    return Part(piece, sample, sums_of(np, own(tensor), piece.offset, trained))


def history_rows(training, step, rank, ranks):
    share = step / len(training.losses)
    weights = {name: each + (share * training.update[name] if step else 0) for name, each in training.start.items()}
    stages = {
        "gradients": training.later_gradients.get(step, training.gradients) if step else {},
        "update": training.end_by_rank.get(rank, weights) if share == 1 else weights,
    }
    rows = {}
    for stage, values in stages.items():
        for name, tensor in values.items():
            piece, own = cut(name, tensor, training.layout, rank, ranks)
            rows[stage, name] = Share(piece.replica, piece.count, sketch_of(np, own, piece.offset))
    return rows


def write_calibration(folder, training, role, ranks):
    found = records.CalibrationRecord(None, "the model is too large")
    if training.precise:
        write_pass(folder, training.precise, f"{role}-precise", ranks)
        found = records.CalibrationRecord("float32", **training.traits)
    write_json(folder / "rank-0" / f"{role}-precise" / records.CALIBRATION, found)


def write_pass(folder, training, role, ranks):
    end = {name: training.start[name] + training.update[name] for name in training.start}
    job, pooled = Job.from_json((folder / records.JOB).read_text()), defaultdict(list)
    for rank in range(ranks):
        here = records.rank_folder(folder, rank) / role
        snapshots = {
            "start": training.start,
            "buffers": training.buffers,
            "gradients": training.gradients,
            "gradient_rms": {name: np.abs(each) for name, each in training.gradients.items()},
            "end": training.end_by_rank.get(rank, end),
        }
        for snapshot, values in snapshots.items():
            layout = "whole" if snapshot == "buffers" else training.layout
            if job.pooled_samples:
                rest = (layout, rank, ranks, training.limit, training if snapshot == "end" else None)
                pooled[snapshot].append([part_of(name, tensor, *rest) for name, tensor in values.items()])
                continue
            pieces = [cut(name, tensor, layout, rank, ranks) for name, tensor in values.items()]
            write_json(here / f"{snapshot}.json", [piece for piece, _ in pieces])
            np.savez(here / f"{snapshot}.npz", values=np.concatenate([[], *(part for _, part in pieces)]))
        for step, loss in enumerate(training.losses, 1):
            append_json(here / records.STEPS, records.Step(step, loss, [f"{training.data}-{step}-{rank}"], 0.1))
        write_json(here / records.SUMMARY, records.PassSummary([], 0, []))
        if training.missing:
            write_json(here.parent / records.EXECUTORS_MISSING, training.missing)
    for snapshot, parts in pooled.items():
        write_pooled(records.rank_folder(folder, 0) / role, snapshot, parts)
    steps = range(len(training.losses) + 1)
    write_history(
        folder / "rank-0" / role, ([history_rows(training, n, r, ranks) for r in range(ranks)] for n in steps)
    )
    if job.calibrate_up_to and not role.endswith("precise"):
        write_calibration(folder, training, role, ranks)


def prepare(options=None, machine=LAPTOP, **keys):
    """The plan of a two-variant case, with its jobs written under ./records."""
    plan = make_plan(RunOptions(str(write_case(**keys)), **(options or {})), machine)
    for each in plan.variants:
        for launch in each.launches:
            folder = Path("records", each.variant.label, launch.name)
            write_json(folder / records.JOB, launch.job)
            write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=0))
    return plan


def verdict_of(plan):
    return json.loads(json.dumps(to_jsonable(judge(plan.question(), Path("records"))), allow_nan=False))


def judged(second, first=None, control=None, **keys):
    plan = prepare(**keys)
    ranks = plan.loaded.ranks
    write_pass(Path("records/first/values"), first or Training(), "main", ranks)
    write_pass(Path("records/second/values"), second, "main", ranks)
    if control:
        write_pass(Path("records/first/values"), Training(), "control", ranks)
        write_pass(Path("records/second/values"), control, "control", ranks)
    return verdict_of(plan)


def make_run(options=None, first=None, second=None, **keys):
    """The run folder ./run. Unless it is given, the second variant differs in its losses."""
    plan = prepare(options, **keys)
    for name, training in (("first", first or Training()), ("second", second or Training(losses=[5.5, 9, 9]))):
        write_pass(Path("records", name, "values"), training, "main", plan.loaded.ranks)
    return keep_run(plan)


def keep_run(plan):
    Path("run").mkdir()
    shutil.move("records", "run")
    shutil.move("case.yaml", "run")
    layout.write_run(Path("run"), layout.RunFile(1, plan.question(), describe(plan)))
    return Path("run")
