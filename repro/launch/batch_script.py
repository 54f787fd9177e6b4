"""The batch script of a launch. Nothing of the case is in it: the agents get that on their standard input."""

import shlex
import sys

from repro.contract import records
from repro.launch.docker_run import image_of, run_options
from repro.launch.nodes.protocol import IMAGE_ID, MARK
from repro.launch.request import Request
from repro.stack.image.reference import is_ours
from repro.stack.installed import ROOT

SCRIPT = "job.sbatch"
ORDERS = "orders.stream"
"""The host appends to this file, and srun passes it on to every node."""


def submit_command(request: Request) -> list[str]:
    folder = request.folder.resolve()
    return ["sbatch", "--parsable", f"--chdir={folder}", *request.site.options.sbatch, str(folder / SCRIPT)]


def batch_script(request: Request) -> str:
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


def _direct(request: Request) -> list[str]:
    program = (
        [f"{ROOT}/bin/entrypoint", f"{ROOT}/bin/repro"]
        if request.site.runtime == "pyxis"
        else [sys.executable, "-m", "repro"]
    )
    return [f'{shlex.join(program)} node "$SLURM_NODEID"', "code=$?"]


def _pyxis(request: Request) -> list[str]:
    reference = image_of(request).reference
    registry, _, name = reference.partition("/")
    if name and ("." in registry or ":" in registry or registry == "localhost"):
        reference = f"{registry}#{name}"
    flags = ["--no-container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"]
    return [f"--container-image={reference}", "--container-workdir=/tmp", *flags]


def _docker(request: Request) -> list[str]:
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
