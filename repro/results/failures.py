"""Works out why a launch failed.

When one rank fails, its peers fail too, with errors that only say that the connection was lost. This module finds the
rank that failed first, and tells a defect in the software under test from a limitation of the machine or the stack.
"""

import math
import re
import signal
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from repro.protocol import records
from repro.results.collectives import deadlocked_ranks, describe_waiting, differing_collectives, is_deadlock_with_nccl
from repro.results.machine_faults import machine_fault_in
from repro.results.output import read_output, without_terminal_codes
from repro.results.reader import LaunchRecords
from repro.results.stalled_collectives import diagnose_stall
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
"""The ways in which a launch can fail. docs/checks.md describes each."""

DEADLOCK = "deadlock, in which"
"""The words with which the message of a script's deadlock begins."""
_SETUP_PHASES = ("import", "connect", "build", "record")
"""No wrapper or compiler is at work in these phases, so a failure lies in the installation, the config or this tool."""
_LAST_OUTPUT_LINES = 5
"""How many lines at the end of a script's output are searched for the reason why it exited."""
_FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_LAST_WORDS = re.compile(
    r"^ {0,9}(?:\[rank\d+\]:)? *what\(\): +(.+)|(Watchdog caught collective operation timeout.*)", re.MULTILINE
)
"""The reason that an uncaught C++ exception, or NCCL's watchdog, prints before it aborts the process."""
_TENSOR_OPTIONS = re.compile(r", TensorDeviceTypes=TensorOptions\((?:[^()]|\([^()]*\))*\)")
"""The defaults that c10d lists for each tensor of two collectives that differ. They would crowd out the difference."""
_LONGEST_HEADLINE = 600
_CASE_ERROR = re.compile(
    r"(FileNotFound|IsADirectory|NotADirectory|Import|Syntax|Indentation|Tab)Error|exit code 2: .*: error: "
)
"""The errors of a file or a name that is missing, of code that does not parse, and of argparse."""
_PASS_THROUGH = ("__getattr__", "__getitem__", "_call_impl", "_wrapped_call_impl")
"""The functions that raise on behalf of their caller, for a wrong name or wrong arguments."""
_TYPO = re.compile(r"(Name|UnboundLocal|Attribute|Type|Key|Index)Error")
_NETWORK_ERROR = re.compile(
    r"Connection closed by peer|DistNetworkError|DistStoreError|nccl(Remote|System)Error|connectFullMesh"
    r"|(?i:gloo|nccl|c10d|TCPStore).{0,300}(Connection (reset|refused|timed out)|Broken pipe|No route to host"
    r"|Network is unreachable|Socket Timeout|remote process exited)"
)
"""If such an error is the first failure of a launch on several nodes, the network may be to blame."""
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
class Failure:
    """Why a launch did not finish, or would not finish on the reporter's GPU."""

    kind: Kind
    """The way in which it failed."""
    message: str
    """The error, the signal or the launcher's reason."""
    rank: int | None = None
    """The rank that failed first."""
    phase: records.Phase | None = None
    """What that rank was doing."""
    step: int | None = None
    """The training step that it was in."""
    stacks: dict[int, str] = field(default_factory=dict)
    """The traceback of a crash, or the stack of every rank in a hang, by rank."""
    launch: str | None = None
    """The folder of the launch that failed."""
    requested_bytes: int | None = None
    """The size of the allocation that failed for lack of GPU memory."""
    allocated_bytes: int | None = None
    """The GPU memory that the rank had allocated when that allocation failed."""
    node: str | None = None
    """The node that failed, or that the rank ran on."""
    cached_bytes: int | None = None
    """The GPU memory that PyTorch's allocator had also reserved then, in blocks too small for the allocation."""
    collectives: str | None = None
    """How the collectives of a script's ranks differ, if they were logged and they do."""
    comparison: records.FailedComparison | None = None
    """The two tensors of a script's own comparison, if that is what failed and they could be measured."""
    flight_recorder: str | None = None
    """The collective that a stalled launch waited in and the ranks that did not join, from torch's flight recorder."""
    absent_ranks: list[int] = field(default_factory=list)
    """The ranks that did not join it."""

    @property
    def is_defect(self) -> bool:
        """Whether the software under test is to blame."""
        return self.kind in ("crash", "hang") and self.is_in_training

    @property
    def is_in_training(self) -> bool:
        """Whether it happened while a wrapper, a compiler or a script was at work."""
        return self.phase is not None and self.phase not in _SETUP_PHASES

    def is_error_of_case(self, case_files: Collection[str], reference_finished: bool) -> bool:
        """Return whether a crash looks like a mistake in the case's own files, such as a missing file or a typo.

        A typo is an error of a name or a type that a line of those files raised. If the reference finished, the variant
        may have caused it, so it then has to be a name that is not defined.
        """
        if self.kind != "crash" or not case_files:
            return False
        frames = re.findall(r'^  File "(.*)", line \d+, in (.*)', self.stacks.get(self.rank or 0, ""), re.MULTILINE)
        callers = [Path(file) for file, function in frames if function not in _PASS_THROUGH]
        is_in_case = any(file.parent.name == "case" and file.name in case_files for file in callers[-1:])
        is_typo = _TYPO.match(self.message) and (self.message.startswith("NameError") or not reference_finished)
        return bool(_CASE_ERROR.match(self.message) or (is_in_case and is_typo))

    @property
    def lacks_gpu_memory(self) -> bool:
        """Whether the variant ran out of GPU memory, or would have on the reporter's GPU."""
        return self.kind in ("device_oom", "would_not_fit")

    @property
    def summary(self) -> str:
        """One line that says who failed, where and how. A case's `error` may quote it; see `earlier_wording`."""
        if self.kind in ("not_run", "would_not_fit"):
            return self.message
        detail = _headline(self.message)
        if self.node and self.rank is None:
            return f"{self.node} failed: {detail}"
        who = "the launcher" if self.rank is None else f"rank {self.rank}"
        node = f" on {self.node}" if self.node else ""
        phase = f" in {self.phase}" if self.phase not in (None, "script") else ""
        step = f" at step {self.step}" if self.step else ""
        if self.requested_bytes and self.allocated_bytes:
            detail = f"it held {gigabytes(self.allocated_bytes)} and asked for {gigabytes(self.requested_bytes)} more"
        because = "".join(f"; {clause}" for clause in (self.collectives, self.flight_recorder) if clause)
        return f"{who}{node} {_VERBS[self.kind]}{phase}{step}: {detail}{because}"


class _RankRecords:
    """What one rank left behind about its progress and its end."""

    def __init__(self, launch_records: LaunchRecords, number: int) -> None:
        self.number, self.folder = number, launch_records.rank_folders[number]
        self.events = launch_records.read_lines(records.Event, self.folder / records.EVENTS)
        self.outcome = launch_records.read_optional(records.Outcome, self.folder / records.OUTCOME)
        self.exit = launch_records.read_optional(records.Exit, self.folder / records.EXIT)
        self.stack_asked_at = launch_records.read_optional(float, self.folder / records.STACK_ASKED)

    @property
    def stack(self) -> str:
        """The rank's stack dump, or nothing if it wrote none."""
        return read_output(self.folder / records.STACK)

    @property
    def failed_at(self) -> float | None:
        """The time, by its node's clock, from which its peers could notice that it had failed.

        A rank that raised keeps its connections open for a while. A rank that died in that time without writing an
        outcome therefore did not die of the exception, and is the cause, however the two clocks compare.
        """
        if self.outcome:
            return self.outcome.time + records.LINGER_SECONDS if self.outcome.error else None
        return self.exit.time if self.exit else None

    def failure(self, kind: Kind, message: str, stacks: dict[int, str]) -> Failure:
        """Return a failure of this rank, in the last phase that it entered."""
        phase, step = (self.events[-1].phase, self.events[-1].step) if self.events else ("import", None)
        return Failure(kind, message, self.number, phase, step, stacks)


def first_failure(launch_records: LaunchRecords) -> Failure:
    """Return the failure that kept a launch from finishing, leaving aside the failures that followed from it."""
    launch = launch_records.launch
    if launch.ended == "not_started":
        return Failure("not_run", launch.reason)
    if launch.ended == "interrupted":
        return Failure("not_run", "the run was interrupted")
    if launch.ended == "node_failed":
        return Failure("oom_kill" if launch.oom_kills else "node_failed", launch.reason, node=launch.failed_node)
    failure = _first_among_ranks(launch_records, launch)
    if launch_records.job.watches_collectives:
        failure = _with_collectives(failure, launch_records)
    if launch_records.job.keeps_flight_record and failure.kind in ("hang", "timeout"):
        failure = _with_flight_records(failure, launch_records)
    was_aborted = failure.message.startswith("SIGABRT")
    if len(launch.nodes) > 1 and (failure.kind == "crash" or was_aborted) and failure.rank is not None:
        lines = [failure.message]
        if was_aborted:  # NCCL's watchdog prints its reason, and then aborts.
            lines = read_output(launch_records.rank_folders[failure.rank] / records.OUTPUT).splitlines()[-100:]
        if network_error := next(filter(_NETWORK_ERROR.search, lines), None):
            failure = replace(failure, kind="node_failed", message=network_error)
    return replace(failure, node=next((node.name for node in launch.nodes if failure.rank in node.ranks), None))


def _with_collectives(failure: Failure, launch_records: LaunchRecords) -> Failure:
    """Return a script's failure with what the watch on its collectives found: a deadlock, or a difference."""
    if waiting := deadlocked_ranks(launch_records):
        kind: Kind = "hang" if is_deadlock_with_nccl(waiting, launch_records.job) else "unsupported"
        remark = "" if kind == "hang" else "; but NCCL, unlike gloo in its place, might not wait there"
        stacks = {rank.rank: rank.stack for rank in waiting}
        failure = Failure(kind, f"{DEADLOCK} {describe_waiting(waiting)}{remark}", 0, "script", stacks=stacks)
    is_consequence = failure.kind in ("crash", "hang", "timeout")
    return replace(failure, collectives=differing_collectives(launch_records)) if is_consequence else failure


def _with_flight_records(failure: Failure, launch_records: LaunchRecords) -> Failure:
    """Return a stall with what the flight recorder shows, which can tell a hang from slow work although ranks spin."""
    launch, diagnosis = launch_records.launch, diagnose_stall(launch_records)
    if diagnosis is None:
        return failure
    if launch.ended == "stalled" and diagnosis.is_hang:
        culprits = [rank for rank in diagnosis.absent if rank < launch_records.job.processes] or [failure.rank or 0]
        failure = _RankRecords(launch_records, culprits[0]).failure("hang", launch.reason, failure.stacks)
    elif launch.ended == "stalled" and diagnosis.all_joined:
        failure = replace(failure, kind="timeout", message=f"{launch.reason}; check the network with `repro doctor`")
    return replace(failure, flight_recorder=diagnosis.summary, absent_ranks=diagnosis.absent)


def _first_among_ranks(launch_records: LaunchRecords, launch: records.LaunchRecord) -> Failure:
    """Return the failure of the rank that failed first, or that of the launcher if no rank did."""
    ranks = [_RankRecords(launch_records, number) for number in range(launch_records.job.processes)]
    lags = {rank: node.clock_behind for node in launch.nodes for rank in node.ranks}
    ends = [(rank.failed_at + lags.get(rank.number, 0), rank.number) for rank in ranks if rank.failed_at is not None]
    # Dumping the stack of a running thread can crash a rank, so any failure after a dump may be this tool's doing.
    dumps = [rank.stack_asked_at + lags.get(rank.number, 0) for rank in ranks if rank.stack_asked_at]
    if ends and min(ends)[0] < min(dumps, default=math.inf):
        first = ranks[min(ends)[1]]
        if not first.outcome:
            return _from_exit(first, launch)
        comparison = launch_records.read_optional(records.FailedComparison, first.folder / records.COMPARISON)
        return replace(_from_exception(first, first.outcome), comparison=comparison)
    if launch.ended == "stalled":
        return _from_stall(ranks, launch)
    if launch.code == 0:
        return Failure("not_run", f"the ranks finished, but records of {launch_records.name} are missing")
    if launch.code is not None and launch.code < 0:
        return Failure(*_classify_kill(-launch.code, launch))
    if not any(rank.events for rank in ranks):
        last_line = read_output(launch_records.folder / records.LAUNCH_LOG).strip().rpartition("\n")[2]
        return Failure("unsupported", last_line, phase="import")
    return Failure("oom_kill" if launch.oom_kills else "killed", f"its ranks left no outcome; see {records.LAUNCH_LOG}")


def _from_exception(rank: _RankRecords, outcome: records.Outcome) -> Failure:
    """Return the failure of a rank that raised an exception."""
    error, traceback = (without_terminal_codes(text) for text in (outcome.error or "", outcome.traceback))
    # An error may only wrap a fault of the machine, which then comes before it in the traceback.
    causes = re.findall(r"^\S.*(?=\n\nThe above exception was the direct cause)", traceback, re.MULTILINE)
    kind: Kind = "unsupported" if outcome.unsupported else classify_error("\n".join([error, *causes]))
    failure = rank.failure(kind, error, {rank.number: traceback})
    if kind != "device_oom":
        return failure
    requested, allocated = _size(r"Tried to allocate {}", error), _size(r"{} is allocated by PyTorch", error)
    cached = _size(r"{} is reserved by PyTorch but unallocated", error)
    return replace(failure, requested_bytes=requested, allocated_bytes=allocated, cached_bytes=cached)


def classify_error(error: str) -> Kind:
    """Return the fault of the machine or the stack that an error message shows, or else `crash`."""
    return machine_fault_in(error) or "crash"


def _size(pattern: str, message: str) -> int | None:
    """Return the bytes at `{}` in the pattern. The CUDA allocator's message is the only record of these sizes."""
    units = ["bytes", "KiB", "MiB", "GiB"]
    match = re.search(pattern.format(rf"(\d{{1,15}}(?:\.\d{{1,6}})?) ({'|'.join(units)})"), message)
    return round(float(match[1]) * 1024 ** units.index(match[2])) if match else None


def _from_exit(rank: _RankRecords, launch: records.LaunchRecord) -> Failure:
    """Return the failure of a rank whose process ended without an exception."""
    code = rank.exit.code if rank.exit else 0
    if code < 0 and -code not in _FAULT_SIGNALS:
        return rank.failure(*_classify_kill(-code, launch), {})
    message = _signal_name(-code) if code < 0 else f"exit code {code}"
    output = read_output(rank.folder / records.OUTPUT)
    if code == -signal.SIGABRT and (reasons := _LAST_WORDS.findall(output)):
        message += f": {''.join(reasons[0])}"
        is_timeout = "Watchdog caught" in message
        return rank.failure("timeout" if is_timeout else classify_error(message), message, {rank.number: rank.stack})
    lines = output.strip().splitlines()[-_LAST_OUTPUT_LINES:]
    is_script = bool(rank.events) and rank.events[-1].phase == "script"
    kind = classify_error("\n".join([message, *lines])) if is_script or code > 0 else "crash"
    # A script or a library may print its reason and exit. Only the last line may match the bug's error, since the
    # others may be printed in any run.
    if lines and (is_script or kind != "crash"):
        return rank.failure(kind, f"{message}: {lines[-1]}", {rank.number: rank.stack})
    return rank.failure(classify_error(message), message, {rank.number: rank.stack})


def _classify_kill(signal_number: int, launch: records.LaunchRecord) -> tuple[Kind, str]:
    """Return the kind and the message for a process that a signal from outside ended."""
    if signal_number != signal.SIGKILL:
        return "killed", _signal_name(signal_number)
    if launch.oom_kills:
        return "oom_kill", "SIGKILL from the kernel's out-of-memory killer"
    return "killed", "SIGKILL, as from an out-of-memory killer, though the kernel counted no such kill"


def _from_stall(ranks: list[_RankRecords], launch: records.LaunchRecord) -> Failure:
    """Return the failure of a launch that stopped making progress, naming the rank that most likely held it up."""
    stacks = {rank.number: rank.stack for rank in ranks}
    if launch.paused_ranks:
        return ranks[launch.paused_ranks[0]].failure("killed", f"it was paused; {launch.reason}", stacks)
    frames = {rank.number: _main_frames(stacks[rank.number]) for rank in ranks}
    ranks_with_frames = Counter(frames.values())

    def innocence(rank: _RankRecords) -> tuple[int, bool, int]:
        """Rank lowest the one that is furthest behind, then one not waiting in a collective, then the odd one out."""
        is_waiting = "distributed" in frames[rank.number].partition("\n")[0]
        return len(rank.events), is_waiting, ranks_with_frames[frames[rank.number]]

    culprit = min(ranks, key=innocence)
    if launch.busy:
        return culprit.failure("timeout", f"{launch.reason}, though still computing; raise the case's timeout", stacks)
    return culprit.failure("hang", f"{launch.reason}, with every rank asleep", stacks)


def _main_frames(dump: str) -> str:
    """Return the main thread's frames, innermost first. faulthandler lists that thread last."""
    threads = re.findall(r"\(most recent call first\):\n((?:  .*\n?)*)", dump)
    return str(threads[-1]) if threads else ""


def innermost_frame(dump: str) -> str:
    """Return the main thread's innermost frame in a stack dump, as `file:line in function`."""
    match = re.search(r'File "(?:.*/)?([^/"]+)", line (\d+) in (.+)', _main_frames(dump))
    return "{}:{} in {}".format(*match.groups()) if match else "an unknown place"


def _headline(message: str) -> str:
    """Return the first line of a message, or all its lines if the first ends in a colon, cut if that is very long."""
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    text = _TENSOR_OPTIONS.sub("", " ".join(lines if lines[0].endswith(":") else lines[:1]))
    return text if len(text) <= _LONGEST_HEADLINE else f"{text[:_LONGEST_HEADLINE]}..."


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
