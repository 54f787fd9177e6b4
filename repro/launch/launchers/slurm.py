"""The launcher that submits each launch to Slurm as a batch job.

The job's `srun` starts an agent on every node. The host talks to the agents through files in the run folder, which
the nodes must therefore share: it appends its messages to one file that `srun` passes to every agent's standard input,
and `srun` writes each agent's output to a file of its own.
"""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from repro.launch.agent.messages import AgentExited
from repro.launch.agent.nodes import NodeGroup
from repro.launch.agent.watch import watch_nodes
from repro.launch.base import Launcher, LaunchRequest
from repro.launch.batch_script import AGENT_INPUT, batch_script
from repro.launch.site import Site
from repro.protocol import records
from repro.protocol.io import write_text
from repro.utils.errors import CannotRun
from repro.utils.text import count

_SCRIPT = "job.sbatch"
_PROGRAMS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun")
_ANSWER_SECONDS = 20
_END_SECONDS = 60
_WAITING_STATES = re.compile(r"PENDING|CONFIGURING|REQUEUE\w*|RESV_DEL_HOLD|COMPLETING")
"""In these states, a job's list of nodes is empty or partial."""
_FINAL_STATES = re.compile(r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
_HOPELESS = re.compile(r"Partition(Config|TimeLimit)|BadConstraints|InvalidQOS|\w+NotAllowed|\w+PerJob(Limit)?")
"""A job that waits for one of these reasons will still be waiting when every other job has ended.

`InvalidAccount` is not among them. Slurm 23.11 shows it for healthy jobs, and sbatch itself refuses a wrong account.
"""
_FAULTS = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory",
    "SUSPENDED": "is suspended",
}


def _run_slurm(*command: str) -> str:
    """Run one of Slurm's commands and return its output. Raise `CannotRun` if it fails or does not answer."""
    # A user's default filters would hide our job.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, env=env, timeout=_ANSWER_SECONDS, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise CannotRun(f"{command[0]} got no answer from Slurm in {_ANSWER_SECONDS} s") from None
    if result.returncode:
        raise CannotRun(" ".join((result.stderr or result.stdout).split()) or f"{command[0]} failed")
    return result.stdout.strip()


@dataclass(frozen=True)
class _JobState:
    """What `squeue` says of a job."""

    name: str
    reason: str = ""
    nodes: str = ""
    """The job's nodes in Slurm's compressed form, such as `n[1-2]`."""
    partitions: str = ""
    """The partitions in which it may run, with commas between them."""

    @property
    def is_final(self) -> bool:
        """Whether the job has ended."""
        return _FINAL_STATES.fullmatch(self.name) is not None


class SlurmNodes(NodeGroup):
    """The nodes that Slurm allocates to the batch job of one launch."""

    def __init__(self, request: LaunchRequest) -> None:
        super().__init__(request)
        self._job_id: str | None = None
        self._cluster_options: list[str] = []
        self._hostnames: list[str] = []
        self._last_state = _JobState("PENDING", "None")
        self._last_hopeful: _JobState | None = None
        """The last state in which the job was found able to run. Checking that can take a request to Slurm."""
        self._asked_at, self._created_at = 0.0, time.monotonic()

    def start(self) -> None:
        """Write the batch script and submit it."""
        if re.search(r"[%\\]", str(self.request.folder.resolve())):
            raise CannotRun("Slurm reads % and \\ in a path as a pattern; choose a run folder without them")
        write_text(self.request.folder / _SCRIPT, batch_script(self.request))
        (self.request.folder / AGENT_INPUT).touch(0o600)
        if self.request.job.rehearses and self.request.site.gpus_per_node != 0:
            _test_real_request(self.request)
        try:
            self._job_id, _, cluster = _run_slurm(*_submit_command(self.request)).rpartition("\n")[2].partition(";")
        except CannotRun as error:
            raise CannotRun(f"Slurm refused a job for {self._requested}: {error}") from None
        self._cluster_options = [f"--clusters={cluster}"] if cluster else []

    def queued(self) -> str | None:
        """Return why the job is still waiting. Once it runs, look up the names of its nodes and return None."""
        state, job = self._state(), f"Slurm job {self._job_id}"
        if _WAITING_STATES.fullmatch(state.name):
            if state != self._last_hopeful and self._can_never_run(state):
                raise CannotRun(
                    f"Slurm can never schedule job {self._job_id}, for {self._requested}: {state.reason}; compare "
                    f"`{shlex.join(['sbatch', *_sbatch_options(self.request)])}` with `sinfo --long --Node`"
                )
            self._last_hopeful = state
            return f"{job} is waiting" if state.reason == "None" else f"{job} is waiting ({state.reason})"
        if not state.nodes:
            raise CannotRun(f"{job} {_FAULTS.get(state.name, 'ended')} before it had any node")
        self._hostnames = _run_slurm("scontrol", "show", "hostnames", state.nodes).split()
        if len(self._hostnames) != self.request.nodes:
            raise CannotRun(f"{job} was given {state.nodes}, not {self._requested}; check the site's options")
        return None

    def name(self, node: int) -> str:
        """Return the node's number, with Slurm's name for it once that is known."""
        return f"node {node} ({self._hostnames[node]})" if node < len(self._hostnames) else f"node {node}"

    def addresses(self) -> list[str]:
        """Return each node's `NodeAddr`, since Slurm's name for a node need not resolve."""
        listing = self._ask_cluster("scontrol", "--oneliner", "show", "node", ",".join(self._hostnames))
        addresses = dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", listing))
        return [addresses.get(hostname, hostname) for hostname in self._hostnames]

    def send(self, data: bytes) -> None:
        """Append to the file that srun passes to every agent."""
        if self._job_id:
            with (self.request.folder / AGENT_INPUT).open("ab") as file:
                file.write(data)

    def exit_of(self, node: int) -> AgentExited | None:
        """Report a failure once the whole job has ended. The batch script reports each agent's own exit code."""
        return AgentExited(1, 0) if self._state().is_final else None

    def failed_start(self, node: int) -> AgentExited | None:
        """Report a task that never ran its lines, as when pyxis fails. The other nodes keep the job running."""
        code = _task_exit_codes(self._job_log()).get(node)
        return None if code is None else AgentExited(code, 0)

    def diagnose(self, node: int) -> tuple[str, str] | None:
        """Ask Slurm whether a node is down, or why the job ended."""
        state = self._wait_until(lambda state: state.name != "COMPLETING")
        with suppress(CannotRun):
            listing = self._ask_cluster("sinfo", "-h", "-N", f"--nodes={','.join(self._hostnames)}", "--format=%N %T")
            for hostname in re.findall(r"^(\S+) (?:down|fail)", listing, re.MULTILINE):
                if hostname in self._hostnames:
                    return self.name(self._hostnames.index(hostname)), "Slurm says that it is down"
        shown = self._hostnames if len(self._hostnames) <= 4 else [*self._hostnames[:4], "..."]
        allocation, job = f"the allocation ({','.join(shown)})", f"Slurm job {self._job_id}"
        if state.name in _FAULTS:
            return allocation, f"{job} {_FAULTS[state.name]}"
        if state.is_final and not self.log(node).exists():
            last_line = self._job_log().strip().rpartition("\n")[2]
            return allocation, f"{job} ended at once: {last_line or 'can the nodes write to the run folder?'}"
        return None

    def close(self) -> list[str]:
        """Give the job a moment to end by itself, then cancel it and wait until it has ended."""
        leftovers = []
        if self._job_id is None:  # sbatch may have timed out after Slurm took the job.
            with suppress(CannotRun):
                _run_slurm("scancel", f"--name={self.request.name}")
        else:
            self._wait_until(lambda state: state.name != "RUNNING", seconds=3)
            with suppress(CannotRun):
                self._ask_cluster("scancel", self._job_id)
            if not (state := self._wait_until(lambda state: state.is_final)).is_final:
                leftovers = [f"Slurm job {self._job_id} is still {state.name}; end it with `scancel {self._job_id}`"]
        (self.request.folder / AGENT_INPUT).unlink(missing_ok=True)
        return leftovers

    @property
    def _requested(self) -> str:
        """The resources that the job asks for, in words."""
        nodes, gpus = count(self.request.nodes, "node"), self.request.gpus_per_node
        return f"{nodes} with {count(gpus, 'GPU')} each" if gpus else nodes

    def _can_never_run(self, state: _JobState) -> bool:
        """Return whether the job waits for a reason that no wait can remove."""
        if "," in state.partitions:  # The reason is that of only one of them.
            return False
        if state.reason == "PartitionNodeLimit":  # Slurm also says this while some of the nodes are down or drained.
            with suppress(CannotRun):
                partition = self._ask_cluster("scontrol", "--all", "show", "partition", state.partitions)
                return not _is_within_limits(partition, self.request.nodes)
        return _HOPELESS.fullmatch(state.reason) is not None

    def _job_log(self) -> str:
        """Return what the batch script and srun have printed."""
        log = self.request.folder / records.LAUNCH_LOG
        return log.read_text(errors="replace") if log.exists() else ""

    def _ask_cluster(self, program: str, *arguments: str) -> str:
        """Run one of Slurm's commands against the cluster that took the job, and return its output."""
        return re.sub(r"^CLUSTER: .*\n?", "", _run_slurm(program, *self._cluster_options, *arguments))

    def _state(self, refresh: bool = False) -> _JobState:
        """Return the job's state, which may be up to 10 seconds old unless `refresh` is set.

        Slurm is asked less often as the job grows older, because one controller serves all of a cluster's users.
        """
        now = time.monotonic()
        if self._job_id and (refresh or now - self._asked_at > min(10, 0.5 + (now - self._created_at) / 30)):
            options = ["-h", "--all", "--states=all", f"--jobs={self._job_id}", "--format=%T|%r|%N|%P"]
            try:
                self._last_state = _JobState(*(self._ask_cluster("squeue", *options) or "COMPLETED").split("|", 3))
            except CannotRun as error:
                # The controller may be away for a while, but a job that it has forgotten is over.
                if "Invalid job id" in str(error):
                    self._last_state = _JobState("COMPLETED")
            self._asked_at = time.monotonic()
        return self._last_state

    def _wait_until(self, condition: Callable[[_JobState], bool], seconds: float = _END_SECONDS) -> _JobState:
        """Wait until the job's state meets a condition or the time is up, and return the last state."""
        deadline = time.monotonic() + seconds
        while not condition(state := self._state(refresh=True)) and time.monotonic() < deadline:
            time.sleep(0.5)
        return state


def _is_within_limits(partition: str, nodes: int) -> bool:
    """Return whether a partition, as `scontrol show partition` describes it, could ever give a job that many nodes."""
    limits = {name: int(number) for name, number in re.findall(r"\b(Min|Max|Total)Nodes=(\d+)", partition)}
    return limits.get("Min", 0) <= nodes <= min(limits.get("Max", nodes), limits.get("Total", nodes))


def _task_exit_codes(log: str) -> dict[int, int]:
    """Return the exit code of each task that srun has reported as failed, in lines such as `tasks 0,2-3: Exited`."""
    codes: dict[int, int] = {}
    for tasks, code in re.findall(r"^srun: error: \S+: tasks? ([\d,-]+): Exited with exit code (\d+)", log, re.M):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", tasks):
            codes |= dict.fromkeys(range(int(first), int(last or first) + 1), int(code))
    return codes


def _sbatch_options(request: LaunchRequest) -> list[str]:
    return request.site.options.sbatch + (request.site.options.rehearsal if request.job.rehearses else [])


def _submit_command(request: LaunchRequest) -> list[str]:
    folder = request.folder.resolve()
    return ["sbatch", "--parsable", f"--chdir={folder}", *_sbatch_options(request), str(folder / _SCRIPT)]


def _test_real_request(request: LaunchRequest) -> None:
    """Ask Slurm whether it could schedule the job with GPUs that this rehearsal stands in for, and submit nothing."""
    options = [f"--gres=gpu:{request.ranks_per_node}", *request.site.options.sbatch]
    try:
        _run_slurm("sbatch", "--test-only", *options, str(request.folder.resolve() / _SCRIPT))
    except CannotRun as error:
        raise CannotRun(
            f"Slurm could not schedule the real job, `sbatch --nodes={request.nodes} {shlex.join(options)}`: {error}; "
            "compare that with `sinfo --long --Node`, or set the site's gpus_per_node to 0 if it has no GPUs"
        ) from None


def _commands(request: LaunchRequest) -> str:
    script = shlex.quote(str(request.folder.resolve() / _SCRIPT))
    return f"cat > {script} <<'END'\n{batch_script(request)}END\n{shlex.join(_submit_command(request))}\n"


def _unavailable(site: Site) -> str | None:
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"Slurm's {missing[0]} is not installed"
    plugin_option = site.runtime_spec.srun_option
    try:
        _run_slurm("scontrol", "ping")
        if plugin_option and plugin_option not in _run_slurm("srun", "--help"):
            return f"this Slurm has no {site.runtime}: srun does not know {plugin_option}; use runtime docker or venv"
    except CannotRun as error:
        return f"Slurm does not answer: {str(error)[:200]}"
    return None


LAUNCHER = Launcher(lambda request, observer: watch_nodes(SlurmNodes(request), observer), _commands, _unavailable)
