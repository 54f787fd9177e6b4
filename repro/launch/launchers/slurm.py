"""The launcher that submits each launch to Slurm as a batch job.

The job's `srun` starts an agent on every node. The host talks to the agents through files in the run folder, which
the nodes must therefore share: it appends its messages to one file that `srun` passes to every agent's standard input,
and `srun` writes each agent's output to a file of its own. No text from the case is ever part of the batch script.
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

from repro.launch.agent.messages import MARK, AgentExited
from repro.launch.agent.nodes import NodeGroup
from repro.launch.agent.watch import watch_nodes
from repro.launch.base import Launcher, LaunchRequest
from repro.launch.runtimes import WrappedCommand
from repro.launch.site import Site
from repro.protocol import records
from repro.protocol.io import write_text
from repro.registry import load
from repro.utils.errors import CannotRun
from repro.utils.text import count

_SCRIPT = "job.sbatch"
_AGENT_INPUT = "orders.stream"
"""The host appends its messages to this file, and srun passes them on to every node."""
_PROGRAMS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun")
_ANSWER_SECONDS = 20
_END_SECONDS = 60
_WAITING_STATES = re.compile(r"PENDING|CONFIGURING|REQUEUE\w*|RESV_DEL_HOLD|COMPLETING")
"""In these states, a job's list of nodes is empty or partial."""
_FINAL_STATES = re.compile(r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
_HOPELESS = re.compile(r"Partition(Config|(Node|Time)Limit)|BadConstraints|Invalid\w+|\w+NotAllowed|\w+PerJob(Limit)?")
"""A job that waits for one of these reasons will still be waiting when every other job has ended."""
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
        self._asked_at, self._created_at = 0.0, time.monotonic()

    def start(self) -> None:
        """Write the batch script and submit it."""
        if re.search(r"[%\\]", str(self.request.folder.resolve())):
            raise CannotRun("Slurm reads % and \\ in a path as a pattern; choose a run folder without them")
        write_text(self.request.folder / _SCRIPT, _batch_script(self.request))
        (self.request.folder / _AGENT_INPUT).touch(0o600)
        try:
            self._job_id, _, cluster = _run_slurm(*_submit_command(self.request)).rpartition("\n")[2].partition(";")
        except CannotRun as error:
            raise CannotRun(f"Slurm refused a job for {self._requested}: {error}") from None
        self._cluster_options = [f"--clusters={cluster}"] if cluster else []

    def queued(self) -> str | None:
        """Return why the job is still waiting. Once it runs, look up the names of its nodes and return None."""
        state, job = self._state(), f"Slurm job {self._job_id}"
        if _WAITING_STATES.fullmatch(state.name):
            if _HOPELESS.fullmatch(state.reason):
                raise CannotRun(f"Slurm can never schedule job {self._job_id}, for {self._requested}: {state.reason}")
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
            with (self.request.folder / _AGENT_INPUT).open("ab") as file:
                file.write(data)

    def exit_of(self, node: int) -> AgentExited | None:
        """Report a failure once the whole job has ended. The batch script reports each agent's own exit code."""
        return AgentExited(1, 0) if self._state().is_final else None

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
            log = self.request.folder / records.LAUNCH_LOG
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else None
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
        (self.request.folder / _AGENT_INPUT).unlink(missing_ok=True)
        return leftovers

    @property
    def _requested(self) -> str:
        """The resources that the job asks for, in words."""
        nodes, gpus = count(self.request.nodes, "node"), self.request.gpus_per_node
        return f"{nodes} with {count(gpus, 'GPU')} each" if gpus else nodes

    def _ask_cluster(self, program: str, *arguments: str) -> str:
        """Run one of Slurm's commands against the cluster that took the job, and return its output."""
        return re.sub(r"^CLUSTER: .*\n?", "", _run_slurm(program, *self._cluster_options, *arguments))

    def _state(self, refresh: bool = False) -> _JobState:
        """Return the job's state, which may be up to 10 seconds old unless `refresh` is set.

        Slurm is asked less often as the job grows older, because one controller serves all of a cluster's users.
        """
        now = time.monotonic()
        if self._job_id and (refresh or now - self._asked_at > min(10, 0.5 + (now - self._created_at) / 30)):
            options = ["-h", "--all", "--states=all", f"--jobs={self._job_id}", "--format=%T|%r|%N"]
            try:
                self._last_state = _JobState(*(self._ask_cluster("squeue", *options) or "COMPLETED").split("|", 2))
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


def _batch_script(request: LaunchRequest) -> str:
    """Return the script that runs an agent on every node, in the way that the site's runtime wraps it."""
    agent: WrappedCommand = load(request.site.runtime_spec.wrapper)(request, "$SLURM_NODEID", "$SLURM_STEP_GPUS")
    directives = [
        f"--job-name={request.name}",
        f"--nodes={request.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={request.ranks_per_node}",
        *([f"--gres=gpu:{request.gpus_per_node}"] if request.gpus_per_node else []),
        "--no-requeue",
        f"--output={records.LAUNCH_LOG}",
        "--open-mode=append",
    ]
    # The other nodes live on when one fails, so that the host can tell which failed first.
    options = ["--kill-on-bad-exit=0", "--wait=0", "--input=all", "--output=node-%t.stream", "--error=node-%t.log"]
    if agent.srun_variables:  # After `sbatch --export=NONE`, srun would not pass on the script's own variables either.
        options.append("--export=ALL")
    options += agent.srun_options + request.site.options.srun
    # Slurm does not keep each task's exit code, so the task prints it as an `AgentExited` message.
    report = f"""printf '\\n{MARK}{{"kind": "gone", "code": %d, "oom_kills": %d}}\\n' "$code" "${{kills:-0}}\""""
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in directives),
        "",
        "node() {",
        *(f"  {line}" for line in [*agent.lines, report]),
        "}",
        "",
        *(f"export {name}={shlex.quote(value)}" for name, value in agent.srun_variables.items()),
        f'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" {shlex.join(options)} \\',
        f'  bash -c "$(declare -f node); node" < <(exec tail -c +1 -f -s 0.2 --pid=$$ {_AGENT_INPUT})',
    ]
    return "\n".join(lines) + "\n"


def _submit_command(request: LaunchRequest) -> list[str]:
    folder = request.folder.resolve()
    return ["sbatch", "--parsable", f"--chdir={folder}", *request.site.options.sbatch, str(folder / _SCRIPT)]


def _commands(request: LaunchRequest) -> str:
    script = shlex.quote(str(request.folder.resolve() / _SCRIPT))
    return f"cat > {script} <<'END'\n{_batch_script(request)}END\n{shlex.join(_submit_command(request))}\n"


def _unavailable(site: Site) -> str | None:
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"Slurm's {missing[0]} is not installed"
    plugin_option = site.runtime_spec.srun_option
    try:
        _run_slurm("scontrol", "ping")
        if plugin_option and plugin_option not in _run_slurm("srun", "--help"):
            return f"this Slurm has no {site.runtime}: srun does not know {plugin_option}"
    except CannotRun as error:
        return f"Slurm does not answer: {str(error)[:200]}"
    return None


LAUNCHER = Launcher(lambda request, observer: watch_nodes(SlurmNodes(request), observer), _commands, _unavailable)
