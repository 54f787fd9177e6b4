"""Finds the rank that failed first, and tells a defect from a limit of the machine or the stack."""

import math
import re
import signal
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from repro.protocol import records
from repro.results.reader import LaunchRecords
from repro.utils.text import gigabytes

Kind = Literal[
    "crash",
    "hang",
    "timeout",
    "oom_kill",
    "killed",
    "node_failed",
    "host_oom",
    "device_oom",
    "would_not_fit",
    "unsupported",
    "not_run",
]

_SETUP_PHASES = ("import", "connect", "build", "record")
"""A failure here is the installation's, the config's or our own, since no wrapper or compiler is at work."""
_LAST_WORDS = 5
"""Lines of a script's output."""
_FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_LIMITS: list[tuple[Kind, str]] = [
    ("device_oom", r"CUDA out of memory|CUDA error: out of memory|^OutOfMemoryError"),
    ("device_oom", r"CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"),
    ("unsupported", r"cannot open shared object file|PermissionError|Read-only file system|unhandled system error"),
    ("host_oom", r"^_?\w*MemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc"),
    (
        "unsupported",
        r"ModuleNotFoundError|InvalidCxxCompiler|CppCompileError|Python\.h: No such file|Failed to find C compiler",
    ),
    (
        "unsupported",
        r"No space left on device|Disk quota exceeded|Too many open files|Resource temporarily unavailable",
    ),
    ("unsupported", r"(?i:gloo) does not support|Cannot use ReduceOp\.\w+ with Gloo|_cpu\" not implemented for"),
    ("unsupported", r"no NVIDIA driver|No CUDA GPUs are available|not compiled with CUDA|no kernel image is available"),
    ("unsupported", r"only supported with GPUs|doesn't have NCCL built in|invalid device ordinal|_cuda_setDevice"),
    ("unsupported", r"Duplicate GPU detected|torch\.cuda\.is_available\(\) is False|needs a non-CPU accelerator"),
]
_NETWORK = re.compile(
    r"Connection closed by peer|DistNetworkError|DistStoreError|nccl(Remote|System)Error|connectFullMesh"
    r"|(?i:gloo|nccl|c10d|TCPStore).{0,300}(Connection (reset|refused|timed out)|Broken pipe|No route to host"
    r"|Network is unreachable|Socket Timeout|remote process exited)"
)
"""As the first failure of a launch on several nodes, such an error may be the network's."""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str
    rank: int | None = None
    phase: records.Phase | None = None
    step: int | None = None
    stacks: dict[int, str] = field(default_factory=dict)
    """By rank: the traceback of a crash, and every rank's stack in a hang."""
    launch: str | None = None
    """The folder of the launch that failed."""
    requested_bytes: int | None = None
    """Out of GPU memory: the allocation that failed."""
    allocated_bytes: int | None = None
    """Out of GPU memory: what the rank held then."""
    node: str | None = None
    cached_bytes: int | None = None
    """Out of GPU memory: what torch's allocator had reserved besides, in pieces too small to serve."""

    @property
    def is_defect(self) -> bool:
        """The software under test is to blame."""
        return self.kind in ("crash", "hang") and self.phase is not None and self.phase not in _SETUP_PHASES

    @property
    def summary(self) -> str:
        if self.kind in ("not_run", "would_not_fit"):
            return self.message
        if self.node and self.rank is None:
            return f"{self.node} failed: {_headline(self.message)}"
        who = "the launcher" if self.rank is None else f"rank {self.rank}" + f" on {self.node}" * bool(self.node)
        where = (f" in {self.phase}" if self.phase not in (None, "script") else "") + (
            f" at step {self.step}" if self.step else ""
        )
        detail = _headline(self.message)
        if self.requested_bytes and self.allocated_bytes:
            detail = f"it held {gigabytes(self.allocated_bytes)} and asked for {gigabytes(self.requested_bytes)} more"
        return f"{who} {_VERBS[self.kind]}{where}: {detail}"


_VERBS: dict[Kind, str] = {
    "crash": "crashed",
    "hang": "hung",
    "timeout": "ran out of time",
    "oom_kill": "was killed for lack of host memory",
    "killed": "was stopped from outside",
    "node_failed": "lost another node",
    "host_oom": "ran out of host memory",
    "device_oom": "ran out of GPU memory",
    "unsupported": "met a limit of this stack or machine",
}


@dataclass(frozen=True)
class _Rank:
    number: int
    folder: Path
    events: list[records.Event]
    outcome: records.Outcome | None
    exit: records.Exit | None

    @property
    def stack(self) -> str:
        return _read_text(self.folder / records.STACK)

    def failed(self, kind: Kind, message: str, stacks: dict[int, str]) -> Failure:
        phase, step = (self.events[-1].phase, self.events[-1].step) if self.events else ("import", None)
        return Failure(kind, message, self.number, phase, step, stacks)


def first_failure(launched: LaunchRecords) -> Failure:
    """Why a launch left a pass unfinished."""
    launch = launched.launch
    if launch.ended == "not_started":
        return Failure("not_run", launch.reason)
    if launch.ended == "interrupted":
        return Failure("not_run", "the run was interrupted")
    if launch.ended == "node_failed":
        return Failure("oom_kill" if launch.oom_kills else "node_failed", launch.reason, node=launch.failed_node)
    failure = _first_among_ranks(launched, launch)
    node = next((each.name for each in launch.nodes if failure.rank in each.ranks), None)
    if len(launch.nodes) > 1 and failure.kind == "crash" and failure.rank is not None:
        said = [failure.message]
        if failure.message.startswith("SIGABRT"):  # NCCL's watchdog prints its reason, and aborts.
            said = _read_text(launched.rank_folders[failure.rank] / records.OUTPUT).splitlines()[-100:]
        if lost := next(filter(_NETWORK.search, said), None):
            failure = replace(failure, kind="node_failed", message=lost)
    return replace(failure, node=node)


def _first_among_ranks(launched: LaunchRecords, launch: records.LaunchRecord) -> Failure:
    ranks = [
        _Rank(
            number,
            folder,
            launched.read_lines(records.Event, folder / records.EVENTS),
            launched.read_optional(records.Outcome, folder / records.OUTCOME),
            launched.read_optional(records.Exit, folder / records.EXIT),
        )
        for number, folder in enumerate(launched.rank_folders)
    ]
    # A rank that raised lingers with its connections open. So a rank that died meanwhile, with no last
    # word, did not die of that: it is the other way round, however the two clocks compare.
    ended = [(rank.exit.time, rank.number) for rank in ranks if rank.exit and not rank.outcome]
    ended += [(r.outcome.time + records.LINGER_SECONDS, r.number) for r in ranks if r.outcome and r.outcome.error]
    behind = {rank: node.clock_behind for node in launch.nodes for rank in node.ranks}
    ended = [(time + behind.get(number, 0), number) for time, number in ended]
    # Dumping the stack of a thread that is running can crash a rank. That is our doing, and so is all that follows.
    asked = {rank.number: launched.read_optional(float, rank.folder / records.STACK_ASKED) for rank in ranks}
    meddled = min((time + behind.get(number, 0) for number, time in asked.items() if time), default=math.inf)
    if ended and min(ended)[0] < meddled:
        first = ranks[min(ended)[1]]
        return _raised(first, first.outcome) if first.outcome else _died(first, launch)
    if launch.ended == "stalled":
        return _stalled(ranks, launch)
    if launch.code == 0:
        return Failure("not_run", f"the ranks finished, but records of {launched.name} are missing")
    if launch.code is not None and launch.code < 0:
        return Failure(*_killed(-launch.code, launch))
    last_line = _read_text(launched.folder / records.LAUNCH_LOG).strip().rpartition("\n")[2]
    if not any(rank.events for rank in ranks):
        return Failure("unsupported", last_line, phase="import")
    return Failure("oom_kill" if launch.oom_kills else "killed", f"its ranks left no outcome; see {records.LAUNCH_LOG}")


def _raised(rank: _Rank, outcome: records.Outcome) -> Failure:
    error = outcome.error or ""
    kind: Kind = "unsupported" if outcome.unsupported else kind_of(error)
    failure = rank.failed(kind, error, {rank.number: outcome.traceback})
    if kind != "device_oom":
        return failure
    requested, allocated = _size(r"Tried to allocate {}", error), _size(r"{} is allocated by PyTorch", error)
    cached = _size(r"{} is reserved by PyTorch but unallocated", error)
    return replace(failure, requested_bytes=requested, allocated_bytes=allocated, cached_bytes=cached)


def kind_of(error: str) -> Kind:
    return next((kind for kind, pattern in _LIMITS if re.search(pattern, error)), "crash")


def _size(pattern: str, message: str) -> int | None:
    """A size from the allocator's message, which is the only place that has it."""
    units = ["bytes", "KiB", "MiB", "GiB"]
    found = re.search(pattern.format(rf"(\d+(?:\.\d+)?) ({'|'.join(units)})"), message)
    return round(float(found[1]) * 1024 ** units.index(found[2])) if found else None


def _died(rank: _Rank, launch: records.LaunchRecord) -> Failure:
    code = rank.exit.code if rank.exit else 0
    if code < 0 and -code not in _FAULT_SIGNALS:
        return rank.failed(*_killed(-code, launch), {})
    message = _signal_name(-code) if code < 0 else f"exit code {code}"
    if rank.events and rank.events[-1].phase == "script":  # It may have printed its reason, and left.
        said = _read_text(rank.folder / records.OUTPUT).strip().splitlines()[-_LAST_WORDS:]
        if said:  # Only the very last can be a signature: the others may be what it prints in any run.
            return rank.failed(kind_of("\n".join(said)), f"{message}: {said[-1]}", {rank.number: rank.stack})
    return rank.failed(kind_of(message), message, {rank.number: rank.stack})


def _killed(number: int, launch: records.LaunchRecord) -> tuple[Kind, str]:
    if number != signal.SIGKILL:
        return "killed", _signal_name(number)
    if launch.oom_kills:
        return "oom_kill", "SIGKILL from the kernel's out-of-memory killer"
    return "killed", "SIGKILL, as from an out-of-memory killer, though the kernel counted no such kill"


def _stalled(ranks: list[_Rank], launch: records.LaunchRecord) -> Failure:
    stacks = {rank.number: rank.stack for rank in ranks}
    if launch.paused_ranks:
        return ranks[launch.paused_ranks[0]].failed("killed", f"it was paused; {launch.reason}", stacks)
    places = {rank.number: _main_frames(stacks[rank.number]) for rank in ranks}
    company = Counter(places.values())

    def suspicion(rank: _Rank) -> tuple[int, bool, int]:
        """Least first: the rank furthest behind, then one that is not waiting for its peers, then the odd one out."""
        place = places[rank.number]
        return len(rank.events), "distributed" in place.partition("\n")[0], company[place]

    culprit = min(ranks, key=suspicion)
    if launch.busy:
        return culprit.failed("timeout", f"{launch.reason}, though still computing; raise the case's timeout", stacks)
    return culprit.failed("hang", f"{launch.reason}, with every rank asleep", stacks)


def _main_frames(dump: str) -> str:
    """The frames of the main thread, which is listed last, innermost first."""
    threads = re.findall(r"\(most recent call first\):\n((?:  .*\n?)*)", dump)
    return str(threads[-1]) if threads else ""


def innermost_frame(dump: str) -> str:
    """Where a stack dump stands, as `file:line in function`."""
    found = re.search(r'File "(?:.*/)?([^/"]+)", line (\d+) in (.+)', _main_frames(dump))
    return "{}:{} in {}".format(*found.groups()) if found else "an unknown place"


def _headline(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    text = " ".join(lines if lines[0].endswith(":") else lines[:1])
    return text if len(text) <= 400 else f"{text[:400]}..."


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
