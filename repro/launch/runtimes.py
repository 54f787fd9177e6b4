"""Wraps the command that starts a node's agent in what a runtime needs: nothing, a Docker container, or pyxis.

A wrapper starts nothing and knows nothing of the batch script that will hold its lines. Each one takes the request and
two shell expressions, which the scheduler expands on the node: the node's number, and the GPUs that it was given.

No text from the case is ever part of a command. The agent receives the job on its standard input.
"""

import shlex
import sys
from dataclasses import dataclass, field

from repro.container.docker_client import LABEL
from repro.container.reference import is_ours
from repro.launch.agent.messages import IMAGE_ID
from repro.launch.base import LaunchRequest
from repro.launch.site import UlimitName
from repro.stack.interpreter import ROOT

_GPU_ULIMITS: dict[UlimitName, int | None] = {"memlock": -1, "stack": 64 * 2**20}


@dataclass(frozen=True)
class WrappedCommand:
    """How one node starts its agent under a runtime."""

    lines: list[str]
    """Lines of bash that run the agent. They set `code` to its exit code, and may set `kills` to its OOM kills."""
    srun_options: list[str] = field(default_factory=list)
    """The options of a runtime that is a Slurm plugin, and so wraps the command from outside."""
    srun_variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that such a plugin reads from the job."""


def without_container(request: LaunchRequest, node: str, gpus: str) -> WrappedCommand:
    """Run the agent with the host's own interpreter, which the nodes must see at the same path."""
    return WrappedCommand(_run_agent([sys.executable, "-m", "repro"], node))


def in_pyxis(request: LaunchRequest, node: str, gpus: str) -> WrappedCommand:
    """Run the image's agent in a container that pyxis makes."""
    image = request.image
    registry, _, name = image.partition("/")
    if name and ("." in registry or ":" in registry or registry == "localhost"):
        image = f"{registry}#{name}"  # This is how enroot separates a registry from an image's name.
    options = [f"--container-image={image}", "--container-workdir=/tmp"]
    options += ["--no-container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"]
    # The image asks for all GPUs, and enroot's hook for them fails on a node with no driver. The job's value wins.
    variables = {} if request.gpus_per_node else {"NVIDIA_VISIBLE_DEVICES": "void"}
    return WrappedCommand(_run_agent([f"{ROOT}/bin/entrypoint", f"{ROOT}/bin/repro"], node), options, variables)


def in_docker(request: LaunchRequest, node: str, gpus: str) -> WrappedCommand:
    """Run the image's agent on the node's own Docker daemon, and remove the container however the script ends."""
    network = "host" if request.nodes > 1 else "none"
    options = shlex.join(docker_run_options(request, network) + request.site.options.docker)
    # The daemon knows nothing of the allocation, so `--gpus=all` would take other jobs' GPUs.
    gpu_option = f' --gpus="\\"device={gpus}\\""' if request.gpus_per_node else ""
    pull = 'docker image inspect "$image" >/dev/null 2>&1 || docker pull --quiet "$image" >&2'
    lines = [
        f"image={shlex.quote(request.image)} name={request.name}-{node} began=$(date +%s)",
        """trap 'docker rm --force "$name" >/dev/null 2>&1' EXIT""",
        "trap 'exit 143' TERM",
        *([] if is_ours(request.image) else [pull]),
        """id=$(docker image inspect --format='{{.Id}}' "$image") && {""",
        f'  docker run --name="$name" --env={IMAGE_ID}="$id"{gpu_option} {options} \\',
        f'    "$id" repro node "{node}" <&0 &',  # Bash runs a trap during `wait`, but not during a foreground command.
        "  wait $!",
        "}",
        "code=$?",
        'kills=$(docker events --since="$began" --until=0s --filter=container="$name" --filter=event=oom | wc -l)',
    ]
    return WrappedCommand(lines)


def docker_run_options(request: LaunchRequest, network: str) -> list[str]:
    """Return the options of `docker run` that every node gets, whichever launcher starts it.

    The caller adds the container's name, its GPUs and the site's own options.
    """
    # With --init, a signal ends the agent. With --rm, the daemon removes the container even if the host has died.
    options = ["--rm", "--interactive", "--init", "--pull=never", "--log-driver=none"]
    options += [f"--label={LABEL}={request.name}", f"--network={network}"]
    ulimits = request.site.ulimits
    if request.gpus_per_node or request.job.rehearses:
        options.append("--ipc=host")
        ulimits = _GPU_ULIMITS | ulimits
    return options + [f"--ulimit={name}={value}" for name, value in ulimits.items() if value is not None]


def _run_agent(program: list[str], node: str) -> list[str]:
    return [f'{shlex.join(program)} node "{node}"', "code=$?"]
