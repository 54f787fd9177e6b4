"""Nodes from Slurm: a batch job for each launch. They share the run folder with the host.

The batch script of a launch. Nothing of the case is in it: the agents get that on their standard input.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from repro.container.reference import is_ours
from repro.launch.agent.messages import IMAGE_ID, MARK, AgentExited
from repro.launch.agent.nodes import NodeGroup
from repro.launch.agent.watch import watch_nodes
from repro.launch.base import Launcher, LaunchRequest
from repro.launch.docker_run import image_of, run_options
from repro.launch.site import Site
from repro.protocol import records
from repro.protocol.io import write_text
from repro.stack.interpreter import ROOT
from repro.utils.errors import CannotRun
from repro.utils.text import count

_ANSWER_SECONDS = 20
_END_SECONDS = 60
_WAITING = re.compile(r"PENDING|CONFIGURING|REQUEUE\w*|RESV_DEL_HOLD|COMPLETING")
"""In these states a job's list of nodes is empty or partial."""
_OVER = re.compile(r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
_NEVER = re.compile(r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid\w+|\w+NotAllowed|\w+PerJob(Limit)?")
"""Reasons for waiting that no other job's end can lift."""
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory",
    "SUSPENDED": "is suspended",
}


def _ask(*command: str) -> str:
    # A user's default filters would hide our job.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=env, timeout=_ANSWER_SECONDS, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise CannotRun(f"{command[0]} got no answer from Slurm in {_ANSWER_SECONDS} s") from None
    if done.returncode:
        raise CannotRun(" ".join((done.stderr or done.stdout).split()) or f"{command[0]} failed")
    return done.stdout.strip()


@dataclass(frozen=True)
class _State:
    name: str
    reason: str = ""
    nodes: str = ""

    @property
    def over(self) -> bool:
        return _OVER.fullmatch(self.name) is not None


class Allocation(NodeGroup):
    def __init__(self, request: LaunchRequest) -> None:
        super().__init__(request)
        self._job: str | None = None
        self._known, self._asked, self._began = _State("PENDING", "None"), 0.0, time.monotonic()
        self._names: list[str] = []
        self._cluster: list[str] = []

    def _ask(self, program: str, *arguments: str) -> str:
        """The cluster that took the job."""
        return re.sub(r"^CLUSTER: .*\n?", "", _ask(program, *self._cluster, *arguments))

    def start(self) -> None:
        if re.search(r"[%\\]", str(self.request.folder.resolve())):
            raise CannotRun("Slurm takes % and \\ in a path for patterns; choose a run folder without them")
        write_text(self.request.folder / SCRIPT, batch_script(self.request))
        (self.request.folder / ORDERS).touch(0o600)
        try:
            self._job, _, cluster = _ask(*submit_command(self.request)).rpartition("\n")[2].partition(";")
            self._cluster = [f"--clusters={cluster}"] if cluster else []
        except CannotRun as error:
            raise CannotRun(f"Slurm refused a job for {self._wanted}: {error}") from None

    @property
    def _wanted(self) -> str:
        gpus = self.request.gpus_per_node
        return count(self.request.nodes, "node") + f" with {count(gpus, 'GPU')} each" * bool(gpus)

    def _state(self, fresh: bool = False) -> _State:
        """Asked for less often as the job grows older: a cluster has one controller for all its users."""
        now = time.monotonic()
        if self._job and (fresh or now - self._asked > min(10, 0.5 + (now - self._began) / 30)):
            try:
                line = self._ask("squeue", "-h", "--all", "--states=all", f"--jobs={self._job}", "--format=%T|%r|%N")
                self._known = _State(*(line or "COMPLETED").split("|", 2))
            except CannotRun as error:  # A controller may be away for a while; a job that it has forgotten is over.
                self._known = _State("COMPLETED") if "Invalid job id" in str(error) else self._known
            self._asked = time.monotonic()
        return self._known

    def queued(self) -> str | None:
        state = self._state()
        if _WAITING.fullmatch(state.name):
            if _NEVER.fullmatch(state.reason):
                raise CannotRun(f"Slurm can never schedule job {self._job}, for {self._wanted}: {state.reason}")
            return f"Slurm job {self._job} waits" + f" ({state.reason})" * (state.reason != "None")
        if not state.nodes:
            raise CannotRun(f"Slurm job {self._job} {_ENDINGS.get(state.name, 'ended')} before it had any node")
        self._names = _ask("scontrol", "show", "hostnames", state.nodes).split()
        if len(self._names) != self.request.nodes:
            raise CannotRun(f"Slurm job {self._job} has {state.nodes}, not {self._wanted}; see the site's options")
        return None

    def name(self, node: int) -> str:
        return f"node {node}" + (f" ({self._names[node]})" if node < len(self._names) else "")

    def addresses(self) -> list[str]:
        listing = self._ask("scontrol", "--oneliner", "show", "node", ",".join(self._names))
        known = dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", listing))
        return [known.get(name, name) for name in self._names]

    def send(self, data: bytes) -> None:
        if self._job:
            with (self.request.folder / ORDERS).open("ab") as file:
                file.write(data)

    def gone(self, node: int) -> AgentExited | None:
        return AgentExited(1, 0) if self._state().over else None

    def diagnose(self, node: int) -> tuple[str, str] | None:
        state = self._until(lambda state: state.name != "COMPLETING")
        everyone = f"the allocation ({','.join(self._names[:4])}{',...' * (len(self._names) > 4)})"
        with suppress(CannotRun):
            listing = self._ask("sinfo", "-h", "--Node", f"--nodes={','.join(self._names)}", "--format=%N %T")
            for down in re.findall(r"^(\S+) (?:down|fail)", listing, re.MULTILINE):
                if down in self._names:
                    return self.name(self._names.index(down)), "Slurm says that it is down"
        if state.name in _ENDINGS:
            return everyone, f"Slurm job {self._job} {_ENDINGS[state.name]}"
        if state.over and not self.log(node).exists():
            log = self.request.folder / records.LAUNCH_LOG
            said = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else None
            return everyone, f"Slurm job {self._job} ended at once: {said or 'can the nodes write to the run folder?'}"
        return None

    def _until(self, done: Callable[[_State], bool], seconds: float = _END_SECONDS) -> _State:
        until = time.monotonic() + seconds
        while not done(state := self._state(fresh=True)) and time.monotonic() < until:
            time.sleep(0.5)
        return state

    def close(self) -> list[str]:
        left = []
        if self._job is None:  # sbatch may have timed out after Slurm took the job.
            with suppress(CannotRun):
                _ask("scancel", f"--name={self.request.name}")
        else:
            self._until(lambda state: state.name != "RUNNING", seconds=3)
            with suppress(CannotRun):
                self._ask("scancel", self._job)
            if not (state := self._until(lambda state: state.over)).over:
                left.append(f"Slurm job {self._job} is still {state.name}; end it with `scancel {self._job}`")
        (self.request.folder / ORDERS).unlink(missing_ok=True)
        return left


def commands(request: LaunchRequest) -> str:
    script = shlex.quote(str(request.folder.resolve() / SCRIPT))
    return f"cat > {script} <<'END'\n{batch_script(request)}END\n{shlex.join(submit_command(request))}\n"


def unavailable(site: Site) -> str | None:
    if missing := [
        each for each in ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun") if not shutil.which(each)
    ]:
        return f"Slurm's {missing[0]} is not installed"
    try:
        _ask("scontrol", "ping")
        if site.runtime == "pyxis" and "--container-image" not in _ask("srun", "--help"):
            return "this Slurm has no pyxis: srun does not know --container-image"
    except CannotRun as error:
        return f"Slurm does not answer: {str(error)[:200]}"
    return None


LAUNCHER = Launcher(lambda request, observer: watch_nodes(Allocation(request), observer), commands, unavailable)


SCRIPT = "job.sbatch"
ORDERS = "orders.stream"
"""The host appends to this file, and srun passes it on to every node."""


def submit_command(request: LaunchRequest) -> list[str]:
    folder = request.folder.resolve()
    return ["sbatch", "--parsable", f"--chdir={folder}", *request.site.options.sbatch, str(folder / SCRIPT)]


def batch_script(request: LaunchRequest) -> str:
    directives = [
        f"--job-name={request.name}",
        f"--nodes={request.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={request.ranks_per_node}",
        *[f"--gres=gpu:{request.gpus_per_node}"] * bool(request.gpus_per_node),
        "--no-requeue",
        f"--output={records.LAUNCH_LOG}",
        "--open-mode=append",
    ]
    # The other nodes live on when one fails, so that the host can tell which was first.
    srun = ["--kill-on-bad-exit=0", "--wait=0", "--input=all", "--output=node-%t.stream", "--error=node-%t.log"]
    srun += _pyxis(request) if request.site.runtime == "pyxis" else []
    body = _docker(request) if request.site.runtime == "docker" else _direct(request)
    # Slurm keeps no task's own exit code.
    gone = f"""printf '\\n{MARK}{{"kind": "gone", "code": %d, "oom_kills": %d}}\\n' "$code" "${{kills:-0}}\""""
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {each}" for each in directives),
        "",
        "node() {",
        *(f"  {line}" for line in [*body, gone]),
        "}",
        "",
        f'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" {shlex.join([*srun, *request.site.options.srun])} \\',
        f'  bash -c "$(declare -f node); node" < <(exec tail -c +1 -f -s 0.2 --pid=$$ {ORDERS})',
    ]
    return "\n".join(lines) + "\n"


def _direct(request: LaunchRequest) -> list[str]:
    program = (
        [f"{ROOT}/bin/entrypoint", f"{ROOT}/bin/repro"]
        if request.site.runtime == "pyxis"
        else [sys.executable, "-m", "repro"]
    )
    return [f'{shlex.join(program)} node "$SLURM_NODEID"', "code=$?"]


def _pyxis(request: LaunchRequest) -> list[str]:
    reference = image_of(request).reference
    registry, _, name = reference.partition("/")
    if name and ("." in registry or ":" in registry or registry == "localhost"):
        reference = f"{registry}#{name}"
    flags = ["--no-container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"]
    return [f"--container-image={reference}", "--container-workdir=/tmp", *flags]


def _docker(request: LaunchRequest) -> list[str]:
    image = image_of(request).reference
    pull = not is_ours(image)
    options = shlex.join(run_options(request, "host" if request.nodes > 1 else "none") + request.site.options.docker)
    # An engine knows nothing of the allocation, and `all` would take other jobs' GPUs.
    gpus = ' --gpus="\\"device=$SLURM_STEP_GPUS\\""' * bool(request.gpus_per_node)
    return [
        f"image={shlex.quote(image)} name={request.name}-$SLURM_NODEID began=$(date +%s)",
        """trap 'docker rm --force "$name" >/dev/null 2>&1' EXIT""",
        "trap 'exit 143' TERM",
        *['docker image inspect "$image" >/dev/null 2>&1 || docker pull --quiet "$image" >&2'] * pull,
        """id=$(docker image inspect --format='{{.Id}}' "$image") && {""",
        f'  docker run --name="$name" --env={IMAGE_ID}="$id"{gpus} {options} \\',
        '    "$id" repro node "$SLURM_NODEID" <&0 &',
        "  wait $!",
        "}",
        "code=$?",
        'kills=$(docker events --since="$began" --until=0s --filter=container="$name" --filter=event=oom | wc -l)',
    ]
