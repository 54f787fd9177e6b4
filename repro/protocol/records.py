"""What ranks and launchers write down, and where. docs/run-folder.md describes the files."""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from repro.protocol.job import PassName

Phase = Literal[
    "import", "connect", "build", "shard", "compile", "record", "forward", "backward", "optimizer", "script"
]
Stage = Literal["forward", "gradients", "update"]
"""Of a step. Its modules' outputs, its gradients, and the weights that it leaves."""
Layout = Literal["whole", "flat", "rows", "dtensor"]
Snapshot = Literal["start", "buffers", "gradients", "end", "gradient_rms", "reloaded", "end_buffers"]
MemoryKind = Literal[
    "parameters",
    "gathered parameters",
    "gradients",
    "optimizer state",
    "saved for backward",
    "temporaries",
    "unattributed",
]

JOB = "job.json"
LAUNCH = "launch.json"
LAUNCH_LOG = "launch.log"
ENVIRONMENT = "environment.json"
EXECUTORS_MISSING = "executors-missing.json"
"""Written only where there are any."""
EVENTS = "events.jsonl"
OUTCOME = "outcome.json"
EXIT = "exit.json"
STACK = "stack.txt"
STACK_ASKED = "stack-asked.json"
"""The time at which a stalled rank was asked for its stack."""
OUTPUT = "output.log"
STEPS = "steps.jsonl"
SUMMARY = "summary.json"
HISTORY = "history.npz"
CALIBRATION = "calibration.json"
RELOAD = "reload.json"
MEMORY = "memory.json"
GROWTH = "growth.jsonl"
BREAKDOWN = "breakdown.json"
MEMORY_SNAPSHOT = "memory-snapshot.pickle"
VIRTUAL_GPU_STOP = "virtual-gpu-stop.txt"
"""Why the virtual GPU ended the rank, if it did."""
POOLED = ".pooled.npz"
"""Follows a snapshot's name."""

BUCKETS = 251
"""The length of a sketch. A prime, so that no column of a matrix falls into one bucket."""

SMALL_GRADIENT = 0.25
"""As a share of the tensor's root mean square."""

CONTEXT_BYTES = 1_500_000_000
"""The most that a process's own CUDA context and communicators take of any card."""

STACK_SIGNAL = signal.SIGURG
"""Makes a rank write its stack. Not SIGUSR1, which Triton's LLVM takes over."""

LINGER_SECONDS = 2.0
"""How long a rank that raised keeps its connections open, so that its peers cannot fail because of it."""


def rank_folder(variant_folder: Path, rank: int) -> Path:
    return variant_folder / f"rank-{rank}"


@dataclass(frozen=True)
class RankEnvironment:
    python: str
    packages: dict[str, str]
    device: str
    device_bytes: int | None = None
    device_bytes_taken: int | None = None
    """What was in use before the model existed: the CUDA context, and other processes."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that `privacy.recorded_variables` allows."""


@dataclass(frozen=True)
class Event:
    """A rank entered a phase."""

    time: float
    pid: int
    role: PassName
    phase: Phase
    step: int | None


@dataclass(frozen=True)
class Step:
    step: int
    loss: float
    """This rank's mean loss, for LitGPT computed in float32 whatever its dtype. NaN in a job that measures."""
    samples: list[str]
    """A digest of each sequence that the rank trained on."""
    seconds: float


@dataclass(frozen=True)
class ShardSpec:
    """The part of a logical tensor that one rank holds: `count` elements from `offset`, in row-major order.

    Local elements past `count` are padding. The values recorded are those at multiples of `stride`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: Layout
    local_shape: tuple[int, ...]
    replica: int
    offset: int
    count: int
    stride: int

    @property
    def recorded(self) -> range:
        """The logical indices of the recorded values."""
        return range(-(-self.offset // self.stride) * self.stride, self.offset + self.count, self.stride)

    @property
    def sample_size(self) -> int:
        """Of the whole tensor."""
        return len(range(0, math.prod(self.shape), self.stride))


@dataclass(frozen=True)
class Totals:
    """Over all the elements of one copy of a tensor."""

    checksum: int
    """Of the float32 bits and the logical indices. Equal tensors have equal ones, however they are sharded."""
    squares: float
    update_squares: float = 0.0
    """Of end minus start. An element with a small gradient counts for less, here and in the next."""
    trained_squares: float = 0.0
    """Of the elements that ever had a gradient."""


@dataclass(frozen=True)
class AggregatedTensor:
    """One tensor in the index of a pooled snapshot."""

    pieces: dict[int, ShardSpec]
    """By rank."""
    copies: list[Totals]
    """The first replica; and if any other differs from it, the one that differs most."""


def sketch_rows(snapshot: Snapshot, piece: ShardSpec) -> int:
    """How many sketches a pooled snapshot has of each copy: that of the values, then that of the update."""
    return 0 if piece.stride == 1 or snapshot == "gradient_rms" else 2 if snapshot == "end" else 1


def sample_stride(elements: int, limit: int) -> int:
    """A stride that keeps at most `limit` elements and shares no factor with any dimension."""
    stride = max(1, -(-elements // limit))
    while math.gcd(stride, elements) > 1:
        stride += 1
    return stride


@dataclass(frozen=True)
class HistoryEntry:
    """One sketch in a pass's history. The weights before training are the update of step 0."""

    step: int
    stage: Stage
    name: str
    """A parameter's; in the forward, a module's."""
    elements: int
    spread: float = 0.0
    """How far the replica that differs most lies from the first."""
    odd_rank: int | None = None
    """The first rank of that replica."""
    broken_ranks: list[int] = field(default_factory=list)
    """Those that hold a value that is not finite."""


@dataclass(frozen=True)
class CalibrationRecord:
    """What became of a pass's repetition in a higher precision."""

    dtype: str | None
    """None if there was none, for the `reason` given."""
    reason: str = ""
    autocast: str | None = None
    """The dtype, where the workload computes under autocast."""
    routes: bool = False
    """The workload picks among values, as a router of experts does."""
    kinks: dict[str, list[float]] = field(default_factory=dict)
    """By dtype and step: the largest share of a ReLU's inputs that its rounding could move across 0."""
    order: list[str] = field(default_factory=list)
    """A workload's parameters, by their first use in the forward."""
    keeps_state: bool = False
    """Training changed a buffer."""
    plain_loss: float | None = None
    """Of a workload at step 1, with no wrapper and in its own dtype."""
    plain_errors: dict[str, float] = field(default_factory=dict)
    """How far each gradient of that lies from the one in the higher precision."""


@dataclass(frozen=True)
class ReloadRecord:
    """How the trained state fared in a plain model."""

    method: str
    """The call that exported it."""
    export_error: str | None = None
    load_error: str | None = None
    unsupported: bool = False
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    """Where they differ: the exported one and the plain model's."""


@dataclass(frozen=True)
class PassSummary:
    """Written when a pass has finished."""

    executors_used: list[str]
    fusions: int
    """nvFuser's regions in the final traces."""
    notes: list[str]
    loss_dtype: str = "float32"
    draws_random: bool = False
    """The forward used torch's random numbers, as dropout does."""
    executors_given: list[str] = field(default_factory=list)
    """Those that Thunder was given, in order, with `default` spelt out."""


@dataclass(frozen=True)
class MemoryRecord:
    """Device memory over the job's own steps, in bytes."""

    peaks: dict[str, int]
    """The most allocated in each stretch: `setup`, `first forward`, `forward` and so on."""
    reserved: int
    garbage: int = 0
    """What the first steps left in reference cycles, as compilers do, and Python had not collected by the last."""


@dataclass(frozen=True)
class GrowthSample:
    """What is alive after a step, once garbage has been collected."""

    device_bytes: int | None
    host_bytes: int | None
    objects: int


@dataclass(frozen=True)
class MemoryShare:
    kind: MemoryKind
    module: str | None
    size: int


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that are alike in size and origin."""

    shape: tuple[int, ...] | None
    dtype: str | None
    """Both are None for memory that is not known to back a tensor, such as a workspace."""
    count: int
    bytes: int
    """Of them all."""
    module: str | None
    made_by: str | None
    """The operation, kernel or fused region."""
    executor: str | None
    """What ran that: `eager`, `inductor`, or one of Thunder's executors."""
    kind: MemoryKind


@dataclass(frozen=True)
class Breakdown:
    """What was allocated at the peak of one traced step."""

    phase: str
    shares: list[MemoryShare]
    tensors: list[TensorGroup] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """A rank's last word. `error` is None when every pass finished."""

    time: float
    error: str | None = None
    traceback: str = ""
    unsupported: bool = False
    """The worker found that the stack or the machine lacks something that the job needs."""


@dataclass(frozen=True)
class Exit:
    """How a rank's process ended, as its parent saw it. A negative code is a signal."""

    time: float
    code: int


@dataclass(frozen=True)
class Image:
    tag: str
    """Derived from its content when it was built, whatever it has been called since."""
    base: str
    """With its digest, or else its id."""
    id: str | None = None
    """Known only outside the container."""
    reference: str | None = None
    """What it was asked for as, where that is not its tag."""


@dataclass(frozen=True)
class Node:
    name: str
    ranks: list[int]
    code: int | None = None
    """That of its launcher."""
    clock_behind: float = 0.0
    """What to add to its times to get the host's."""


@dataclass(frozen=True)
class LaunchRecord:
    """How the launch ended, as the host saw it."""

    ended: Literal["exited", "stalled", "interrupted", "not_started", "node_failed"]
    reason: str = ""
    code: int | None = None
    seconds: float = 0.0
    oom_kills: int = 0
    """Out-of-memory kills that the kernel counted meanwhile."""
    busy: bool = False
    """At a stall: the processes were still using the processor."""
    paused_ranks: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """Empty where the ranks were the host's own children."""
    failed_node: str | None = None
    images: list[Image] = field(default_factory=list)
