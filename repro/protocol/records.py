"""The records that ranks and launchers write, and the names of their files. docs/run-folder.md describes them."""

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from repro.protocol.job import OptimizerName, PassName
from repro.protocol.shards import ShardSpec

Phase = Literal[
    "import",
    "connect",
    "build",
    "shard",
    "compile",
    "record",
    "forward",
    "backward",
    "optimizer",
    "script",
    "checkpoint",
]
Stage = Literal["forward", "gradients", "update"]
"""The part of a step that a sketch is from: the modules' outputs, the gradients, or the updated weights."""
Snapshot = Literal["start", "buffers", "gradients", "end", "gradient_rms", "reloaded", "end_buffers", "optimizer_state"]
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
"""Lists the Thunder executors that were asked for and are not installed. It is written only if there are any."""
EVENTS = "events.jsonl"
OUTCOME = "outcome.json"
EXIT = "exit.json"
STACK = "stack.txt"
STACK_ASKED = "stack-asked.json"
"""Holds the time at which a stalled rank was asked for its stack."""
ASLEEP = "asleep.json"
"""Holds the seconds for which a stalled rank, and every process that it started, had been idle by then."""
OUTPUT = "output.log"
NCCL_LOG = "nccl.log"
"""NCCL's own log of how it connected. Only the first rank of each node has one."""
STEPS = "steps.jsonl"
SUMMARY = "summary.json"
HISTORY = "history.npz"
CALIBRATION = "calibration.json"
RELOAD = "reload.json"
CHECKPOINT = "checkpoint"
"""The folder of the distributed checkpoint in the launch that saves one. It is removed once it has been loaded."""
CHECKPOINT_STATE = "checkpoint-state.json"
MEMORY = "memory.json"
GROWTH = "growth.jsonl"
BREAKDOWN = "breakdown.json"
MEMORY_SNAPSHOT = "memory-snapshot.pickle"
VIRTUAL_GPU_STOP = "virtual-gpu-stop.txt"
"""Holds the reason why the virtual GPU ended the rank, if it did."""
STAND_INS = "stand-ins.jsonl"
"""Lists, in sentences, what the virtual GPU ran in place of what a script asked for."""
COLLECTIVES = "collectives-{}.jsonl"
"""Lists the collectives of one of a script's ranks. A process that spawns ranks has a file for each in its folder."""
MOST_COLLECTIVES = 50_000
"""A rank logs only its first so many collectives."""
DEADLOCK = "deadlock.json"
"""Says where every rank of a script was waiting, if all were waiting for each other."""
COMPARISON = "comparison.json"
"""Describes the two tensors of a script's own comparison, if the script ended because they differ."""
TRAINING = "training"
"""The folder in which a rank of a script records the training that it was seen to do."""
OBSERVED = "observed.json"
STEP_SKETCHES = "sketches-{}.npz"
"""Holds the sketches that one rank of a script made at one step."""
POOLED = ".pooled.npz"
"""The suffix of a pooled snapshot, which rank 0 writes for all ranks."""

BUCKETS = 251
"""The number of values in a sketch. It is a prime, so that no column of a matrix falls into one bucket."""

SMALL_GRADIENT = 0.25
"""An element's gradient counts as small below this fraction of the root mean square of its tensor's gradient."""

REACHES = {
    "float32": 2.0**-21,
    "2^-18": 2.0**-18,
    "2^-15": 2.0**-15,
    "2^-12": 2.0**-12,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "2^-6": 2.0**-6,
    "2^-4": 2.0**-4,
}
"""The distances, relative to a tensor's typical element, at which a calibration counts close discrete choices.

One that is named after a dtype is how far that dtype's rounding may move a value.
"""

CONTEXT_BYTES = 1_500_000_000
"""An upper bound on the GPU memory that one process's CUDA context and communicators take."""

STACK_SIGNAL = signal.SIGURG
"""The signal that makes a rank write its Python stack. SIGUSR1 cannot be used, because Triton's LLVM takes it over."""

UNNAMED_GPU = "GPU"
"""The device of a script's rank on a real GPU. To ask for its name would start CUDA before the script does."""

LINGER_SECONDS = 2.0
"""How long a rank that raised keeps its connections open, so that its peers cannot fail because of it."""


def rank_folder(variant_folder: Path, rank: int) -> Path:
    """Return the folder in which one rank of a launch writes its records."""
    return variant_folder / f"rank-{rank}"


@dataclass(frozen=True)
class RankEnvironment:
    """The software and the device that a rank ran on."""

    python: str
    packages: dict[str, str]
    device: str
    device_bytes: int | None = None
    device_bytes_taken: int | None = None
    """The GPU memory that the CUDA context and other processes were using before the model was built."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that `repro.protocol.io.recorded_variables` allows."""
    device_index: int | None = None
    """The number of the rank's GPU on its node."""


@dataclass(frozen=True)
class Event:
    """The moment at which a rank entered a phase."""

    time: float
    pid: int
    role: PassName
    phase: Phase
    step: int | None


@dataclass(frozen=True)
class Step:
    """What one rank did in one training step."""

    step: int
    loss: float
    """This rank's mean loss, which for LitGPT is computed in float32. It is NaN in a job that profiles."""
    samples: list[str]
    """A digest of each sequence that the rank trained on."""
    seconds: float
    grad_norm: float | None = None
    """The L2 norm of all gradients that this rank clipped them by, if the job clips."""
    norm_error: float = 0.0
    """The relative error that the CPU makes in the norm of this rank's gradients, if the job may clip them."""


@dataclass(frozen=True)
class Totals:
    """Sums over all the elements of one replica of a tensor."""

    checksum: int
    """A checksum of the float32 bits and logical indices. Equal tensors have equal ones, however they are sharded."""
    squares: float
    update_squares: float = 0.0
    """The sum of squares of end minus start. Here and below, an element with a small gradient has less weight."""
    trained_squares: float = 0.0
    """The sum of squares of the elements that ever had a gradient."""


@dataclass(frozen=True)
class AggregatedTensor:
    """One tensor in the index of a pooled snapshot."""

    pieces: dict[int, ShardSpec]
    """The shard that each rank holds, by rank."""
    copies: list[Totals]
    """The totals of the first replica and, if any other differs from it, of the one that differs most."""


def sketch_rows(snapshot: Snapshot, shard: ShardSpec) -> int:
    """Return how many sketches a pooled snapshot has of each replica: one of the values, then one of the update."""
    if not shard.is_sampled or snapshot == "gradient_rms":
        return 0
    return 2 if snapshot == "end" else 1


@dataclass(frozen=True)
class HistoryEntry:
    """One sketch in a pass's history. The weights before training are the update of step 0."""

    step: int
    stage: Stage
    name: str
    """The name of the parameter or, in the forward stage, of the module."""
    elements: int
    spread: float = 0.0
    """The largest L2 distance between the sketch of the first replica and that of another."""
    odd_rank: int | None = None
    """The first rank of the replica that lies at that distance."""
    broken_ranks: list[int] = field(default_factory=list)
    """The ranks that hold a value that is not finite."""


@dataclass(frozen=True)
class CalibrationRecord:
    """The result of repeating a pass on an unwrapped model in a higher precision."""

    dtype: str | None
    """The higher precision, or None if the pass was not repeated. `reason` then says why."""
    reason: str = ""
    autocast: str | None = None
    """The autocast dtype, if the workload computes under autocast."""
    routes: bool = False
    """Whether the workload selects among values, as an MoE router does."""
    kinks: dict[str, list[float]] = field(default_factory=dict)
    """By key of `REACHES` and by step, the largest share of one operation's discrete choices that are that close.

    Such a choice is the sign of a ReLU's input, the winner of a max pool or the experts that a router selects.
    """
    order: list[str] = field(default_factory=list)
    """The names of a workload's parameters, in the order of their first use in the forward."""
    keeps_state: bool = False
    """Whether training changed a buffer."""
    plain_loss: float | None = None
    """A workload's loss at step 1, with no wrapper and in its own dtype."""
    plain_errors: dict[str, float] = field(default_factory=dict)
    """The L2 distance of each gradient of that step from the same gradient in the higher precision."""


@dataclass(frozen=True)
class ReloadRecord:
    """The result of exporting the trained state and loading it into an unwrapped model."""

    method: str
    """The call that exported the state."""
    export_error: str | None = None
    load_error: str | None = None
    unsupported: bool = False
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    """For each key whose shapes differ, the exported shape and the unwrapped model's."""


@dataclass(frozen=True)
class CheckpointState:
    """What a rank holds besides tensors, just before it saves a checkpoint or just after it has loaded one."""

    step_counts: dict[str, float]
    """The optimizer's count of steps for each parameter that has one."""
    global_random: int
    """A checksum of the state of torch's global random number generators."""
    module_random: dict[str, int]
    """A checksum of the state of each `torch.Generator` that is an attribute of a module."""
    persistent_buffers: list[str]
    """The buffers that belong in the state dict."""


@dataclass(frozen=True)
class NonfiniteState:
    """The first buffer or tensor of the optimizer's state that a rank found not to be finite."""

    step: int
    name: str
    """The name of the buffer, or of the parameter that the state belongs to."""
    optimizer_key: str | None
    """The key in the optimizer's state, such as `exp_avg`, or None for a buffer."""


@dataclass(frozen=True)
class PassSummary:
    """What a rank writes when it has finished a pass."""

    executors_used: list[str]
    fusions: int
    """The number of nvFuser regions in Thunder's final traces."""
    notes: list[str]
    loss_dtype: str = "float32"
    draws_random: bool = False
    """Whether the forward drew from torch's random number generators, as dropout does."""
    executors_given: list[str] = field(default_factory=list)
    """The executors that Thunder was given, in order, with `default` expanded."""
    state_tensors: int | None = None
    """The number of buffers and tensors of the optimizer's state that were checked after every step, if any were."""
    nonfinite_state: NonfiniteState | None = None
    draw_checksum: int = 0
    """The sum of a checksum of the random number generators after each forward that drew from them."""


@dataclass(frozen=True)
class ObservedTraining:
    """What a rank of a script was seen to do, in place of all that a job states for the worker's own training."""

    ranks: int
    steps: int
    """The number of steps that were recorded."""
    steps_taken: int
    micro_steps: int
    """The number of backward passes from a scalar in the first step. Without any, the loss is not known."""
    optimizer: OptimizerName
    """Any optimizer but SGD counts as AdamW, as one that may amplify a small gradient."""
    learning_rate: float
    """The largest of any parameter at any step."""
    weight_decay: float
    compute_dtype: Literal["bfloat16", "float16", "float32", "float64"]
    """The least precise dtype of the weights and of the autograd graph."""
    is_compiled: bool
    summary: PassSummary
    kinks: dict[str, list[float]] = field(default_factory=dict)
    """As in `CalibrationRecord`. Only the run with a perturbed start counts them, and sets `routes`."""
    routes: bool = False


@dataclass(frozen=True)
class MemoryRecord:
    """The GPU memory that the job's training steps used, in bytes."""

    peaks: dict[str, int]
    """The peak allocated memory in each phase: `setup`, `first forward`, `forward` and so on."""
    reserved: int
    garbage: int = 0
    """Memory that the first steps left in reference cycles, as compilers do, and that Python had not yet collected."""


@dataclass(frozen=True)
class GrowthSample:
    """What is still allocated after a step, once garbage has been collected."""

    device_bytes: int | None
    host_bytes: int | None
    objects: int


@dataclass(frozen=True)
class MemoryShare:
    """The bytes of one kind that belong to one module."""

    kind: MemoryKind
    module: str | None
    size: int


@dataclass(frozen=True)
class TensorGroup:
    """A group of tensors that have the same size and origin."""

    shape: tuple[int, ...] | None
    dtype: str | None
    """The shape and the dtype are None for memory that is not known to back a tensor, such as a workspace."""
    count: int
    bytes: int
    """The size of the whole group."""
    module: str | None
    made_by: str | None
    """The operation, kernel or fused region that produced the tensors."""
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
class Collective:
    """One collective that a rank of a script began."""

    name: str
    """The operation, as `torch.distributed` calls it."""
    group: str
    """The name of the process group, which is the same on all its ranks."""
    ranks: tuple[int, ...]
    """The global ranks of that group."""
    size: str
    """The dtype and the number of elements, if those must be equal on all ranks. Otherwise it is empty."""
    line: str
    """The innermost line of the script that led to it, as `FILE:LINE`."""
    is_on_gpu: bool


@dataclass(frozen=True)
class WaitingRank:
    """A rank of a script that has been idle inside `torch.distributed` for some time."""

    rank: int
    collective: Collective | None
    """The oldest collective that it has begun and that has not ended."""
    function: str
    """The innermost function that it is in."""
    line: str
    """The innermost line of the script that it is at, as `FILE:LINE`."""
    stack: str


@dataclass(frozen=True)
class FailedComparison:
    """How two floating-point tensors differ that a script expected to be equal or close."""

    largest_difference: float
    values: tuple[float, float]
    """The elements of the two sides that differ by that much."""
    relative_difference: float
    """The largest difference of two elements, relative to their magnitude plus that of the median element."""
    dtype: str
    """The least precise dtype among the two tensors and, if autograd recorded it, all that they were computed from."""


@dataclass(frozen=True)
class Outcome:
    """The exit record that a rank writes itself. `error` is None when every pass finished."""

    time: float
    error: str | None = None
    traceback: str = ""
    unsupported: bool = False
    """Whether the error is that the stack or the machine lacks something that the job needs."""


@dataclass(frozen=True)
class Exit:
    """How a rank's process ended, as its parent saw it. A negative code is a signal."""

    time: float
    code: int


@dataclass(frozen=True)
class Image:
    """A container image that a launch ran in."""

    tag: str
    """The tag that was derived from the image's content when it was built, whatever it has been called since."""
    base: str
    """The base image, with its digest or else its id."""
    id: str | None = None
    """The image's id, which is known only outside the container."""
    reference: str | None = None
    """The name by which the image was asked for, if that is not its tag."""


@dataclass(frozen=True)
class Node:
    """One machine of a launch, with the ranks that ran on it."""

    name: str
    ranks: list[int]
    code: int | None = None
    """The exit code of the node's launcher."""
    clock_behind: float = 0.0
    """The seconds to add to the node's times to get the host's."""


@dataclass(frozen=True)
class LaunchRecord:
    """How the launch ended, as the host saw it."""

    ended: Literal["exited", "stalled", "interrupted", "not_started", "node_failed"]
    reason: str = ""
    code: int | None = None
    seconds: float = 0.0
    oom_kills: int = 0
    """The number of out-of-memory kills that the kernel counted during the launch."""
    busy: bool = False
    """Whether the processes were still using the CPU when the launch stalled."""
    paused_ranks: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """The nodes of the launch. The list is empty if the ranks were the host's own children."""
    failed_node: str | None = None
    images: list[Image] = field(default_factory=list)
