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
from repro.protocol.shards import ShardSpec, sample_stride
from repro.protocol.sketches import ShardSketch
from repro.run import folder as layout
from repro.run.describe import describe
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.verdict.judge import judge
from repro.worker.capture.aggregate import ShardSample, write_history, write_pooled
from repro.worker.capture.sketch import UpdateState, sketch_of, stats_of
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
    """The values of one made-up pass. Its final weights are `start` plus `update`, reached in equal steps."""

    layout: str = "flat"
    start: dict = field(default_factory=lambda: tensors(1, 0.02))
    update: dict = field(default_factory=lambda: tensors(2, 0.005))
    gradients: dict = field(default_factory=lambda: tensors(3, 1))
    buffers: dict = field(default_factory=lambda: {"cos": np.ones(4)})
    losses: list = field(default_factory=lambda: [5.5, 5.4, 5.3])
    """One loss for each step. If there are not three, give the case `flags={"max_iters": ...}` to match."""
    data: str = "tokens"
    grad_norm: float | None = None
    missing: list = field(default_factory=list)
    """The executors that were asked for and are not installed."""
    end_by_rank: dict = field(default_factory=dict)
    """The final weights of the ranks that differ from the others."""
    gradients_by_rank: dict = field(default_factory=dict)
    """The gradients in the history of the ranks that differ from the others."""
    later_gradients: dict = field(default_factory=dict)
    """The gradients of the steps at which they are not `gradients`."""
    precise: "Training | None" = None
    """Its repetition in a higher precision."""
    traits: dict = field(default_factory=dict)
    """Further fields of the record of that calibration."""
    summary: dict = field(default_factory=lambda: {"state_tensors": 4})
    """Further fields of the summary of the pass."""
    limit: int = 10**9
    """The most elements in a tensor's sample, if rank 0 aggregates the snapshots."""


def cut(name, tensor, layout, rank, ranks, limit=10**9):
    """Return a rank's shard and its recorded values, worked out without the product's help."""
    flat, row = tensor.reshape(-1), math.prod(tensor.shape[1:])
    share = {"whole": flat.size, "flat": math.ceil(flat.size / ranks)}.get(layout, math.ceil(len(tensor) / ranks) * row)
    offset = 0 if layout == "whole" else min(rank * share, flat.size)
    count = min(share, flat.size - offset)
    rows = {"rows": share // row, "dtensor": count // row, "whole": len(tensor)}
    local_shape = (count,) if layout == "flat" else (rows[layout], *tensor.shape[1:])
    stride = sample_stride(flat.size, limit)
    replica = rank if layout == "whole" else 0
    piece = ShardSpec(name, tensor.shape, "bfloat16", layout, local_shape, replica, offset, count, stride)
    indices = np.arange(offset, offset + count)
    return piece, flat[indices[indices % stride == 0]].astype(np.float32)


def part_of(name, tensor, layout, rank, ranks, limit, training=None):
    """Return what a rank sends to rank 0. With `training`, the tensor is a final weight of that training."""
    piece, sample = cut(name, tensor, layout, rank, ranks, limit)

    def local(whole):
        return whole.astype(np.float32).reshape(-1)[piece.offset : piece.offset + piece.count]

    squares = training and training.gradients.get(name, 0 * tensor) ** 2
    trained = training and UpdateState(local(training.start[name]), local(squares), squares.mean())
    return ShardSample(piece, sample, stats_of(np, local(tensor), piece.indices, trained))


def history_rows(training, step, rank, ranks):
    """Return one rank's sketches of one step."""
    share = step / len(training.losses)
    weights = {name: start + (share * training.update[name] if step else 0) for name, start in training.start.items()}
    gradients = training.gradients_by_rank.get(rank, training.later_gradients.get(step, training.gradients))
    stages = {
        "gradients": gradients if step else {},
        "update": training.end_by_rank.get(rank, weights) if share == 1 else weights,
    }
    rows = {}
    for stage, values in stages.items():
        for name, tensor in values.items():
            piece, local = cut(name, tensor, training.layout, rank, ranks)
            rows[stage, name] = ShardSketch(piece.replica, piece.count, sketch_of(np, local, piece.indices))
    return rows


def write_calibration(folder, training, role, ranks):
    record = records.CalibrationRecord(None, "the model is too large")
    if training.precise:
        write_pass(folder, training.precise, f"{role}-precise", ranks)
        record = records.CalibrationRecord("float32", **training.traits)
    write_json(folder / "rank-0" / f"{role}-precise" / records.CALIBRATION, record)


def write_pass(folder, training, role, ranks):
    """Write the records of one finished pass into a launch folder that already has its job."""
    end = {name: training.start[name] + training.update[name] for name in training.start}
    job, pooled = Job.from_json((folder / records.JOB).read_text()), defaultdict(list)
    for rank in range(ranks):
        here = records.rank_folder(folder, rank) / role
        snapshots = {
            "start": training.start,
            "buffers": training.buffers,
            "gradients": training.gradients,
            "gradient_rms": {name: np.abs(gradient) for name, gradient in training.gradients.items()},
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
            append_json(
                here / records.STEPS,
                records.Step(step, loss, [f"{training.data}-{step}-{rank}"], 0.1, training.grad_norm),
            )
        write_json(here / records.SUMMARY, records.PassSummary([], 0, [], **training.summary))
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
    """Plan a case with two variants, write its jobs under ./records, and return the plan."""
    plan = make_plan(RunOptions(str(write_case(**keys)), **(options or {})), machine)
    for planned in plan.variants:
        for launch in planned.launches:
            folder = Path("records", planned.variant.label, launch.name)
            write_json(folder / records.JOB, launch.job)
            write_json(folder / records.LAUNCH, records.LaunchRecord("exited", code=0))
    return plan


def verdict_of(plan):
    """Judge ./records, and return the verdict as it would be read back from JSON."""
    return json.loads(json.dumps(to_jsonable(judge(plan.run_spec(), Path("records"))), allow_nan=False))


def judged(second, first=None, control=None, **keys):
    """Return the verdict on two trainings, of which `first` is the reference. The other one is given first."""
    plan = prepare(**keys)
    ranks = plan.loaded.ranks
    write_pass(Path("records/first/values"), first or Training(), "main", ranks)
    write_pass(Path("records/second/values"), second, "main", ranks)
    if control:
        write_pass(Path("records/first/values"), Training(), "control", ranks)
        write_pass(Path("records/second/values"), control, "control", ranks)
    return verdict_of(plan)


def make_run(options=None, first=None, second=None, **keys):
    """Write the run folder ./run. Unless it is given, the second variant differs in its losses."""
    plan = prepare(options, **keys)
    for name, training in (("first", first or Training()), ("second", second or Training(losses=[5.5, 9, 9]))):
        write_pass(Path("records", name, "values"), training, "main", plan.loaded.ranks)
    return keep_run(plan)


def keep_run(plan):
    """Move ./records and the case into the run folder ./run."""
    Path("run").mkdir()
    shutil.move("records", "run")
    shutil.move("case.yaml", "run")
    layout.write_run_file(Path("run"), plan.run_spec(), describe(plan), plan.options)
    return Path("run")
