"""Wraps the command that starts a node's agent in what a runtime needs: nothing, a Docker container, or pyxis.

A wrapper starts nothing and knows nothing of the batch script that will hold its lines. Each one takes the request and
two shell expressions, which the scheduler expands on the node: the node's number, and the GPUs that it was given.

No text from the case is ever part of a command. The agent receives the job on its standard input.
"""

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from repro.container.docker_client import LABEL
from repro.container.reference import is_fixed, is_ours, split
from repro.launch.agent.messages import IMAGE_ID
from repro.launch.base import LaunchRequest
from repro.launch.site import UlimitName
from repro.stack.interpreter import ROOT
from repro.stack.lock import digest

_GPU_ULIMITS: dict[UlimitName, int | None] = {"memlock": -1, "stack": 64 * 2**20}


@dataclass(frozen=True)
class WrappedCommand:
    """How one node starts its agent under a runtime."""

    lines: list[str]
    """Lines of bash that run the agent. They set `code` to its exit code, and may set `kills` to its OOM kills."""
    srun_options: list[str] = field(default_factory=list)
    """The options, as words of bash, of a runtime that is a Slurm plugin and so wraps the command from outside."""
    preparation: list[str] = field(default_factory=list)
    """Lines of bash that run once, on the first node, before any node starts."""


def without_container(request: LaunchRequest, node: str, gpus: str) -> WrappedCommand:
    """Run the agent with the host's own interpreter, which the nodes must see at the same path."""
    return WrappedCommand(_run_agent([sys.executable, "-m", "repro"], node))


def in_pyxis(request: LaunchRequest, node: str, gpus: str) -> WrappedCommand:
    """Run the image's agent in a container that pyxis makes."""
    preparation = [f"image={shlex.quote(_enroot_name(request.image))}"]
    if request.site.squashfs_folder and is_fixed(request.image):
        preparation += _import_once(PurePosixPath(request.site.squashfs_folder, f"{digest(request.image)}.sqsh"))
    if not request.gpus_per_node:
        # The image asks for all GPUs, and enroot's hook for them fails on a node with no driver. The job's value wins.
        preparation.append("export NVIDIA_VISIBLE_DEVICES=void")
    options = ['--container-image="$image"', "--container-workdir=/tmp", "--container-writable"]
    options += ["--no-container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"]
    return WrappedCommand(_run_agent([f"{ROOT}/bin/entrypoint", f"{ROOT}/bin/repro"], node), options, preparation)


def _enroot_name(image: str) -> str:
    """Return the name of an image as every release of enroot reads it. The path of a file stays as it is."""
    if image.startswith("/"):
        return image
    if "@" in image:  # Before 4.0, enroot takes a digest only in the place of a tag.
        image = f"{split(image)[0]}:{image.partition('@')[2]}"
    registry, _, name = image.partition("/")
    return f"{registry}#{name}" if name and ("." in registry or ":" in registry or registry == "localhost") else image


def _import_once(file: PurePosixPath) -> list[str]:
    """Return lines that replace `$image` with a squashfs file of it, which the first job to need it makes.

    The file gets its name only when it is whole. If the import fails, pyxis tries it again and reports the error.
    """
    return [
        f"file={shlex.quote(str(file))}",
        """trap 'rm -f "$file.$SLURM_JOB_ID"' EXIT""",
        '[ -e "$file" ] || {',
        '  mkdir -p "${file%/*}" && enroot import --output "$file.$SLURM_JOB_ID" "docker://$image" &&',
        '    mv -n "$file.$SLURM_JOB_ID" "$file"',
        "}",
        '[ -e "$file" ] && image=$file',
    ]


def in_docker(request: LaunchRequest, node: str, gpus: str) -> WrappedCommand:
    """Run the image's agent on the node's own Docker daemon, and remove the container however the script ends."""
    network = "host" if request.nodes > 1 else "none"
    options = shlex.join(docker_run_options(request, network) + request.site.options.docker)
    # The daemon knows nothing of the allocation, so `--gpus=all` would take other jobs' GPUs.
    gpu_option = ' --gpus="\\"device=$gpus\\""' if request.gpus_per_node else ""
    pull = 'docker image inspect "$image" >/dev/null 2>&1 || docker pull --quiet "$image" >&2'
    lines = [
        f"image={shlex.quote(request.image)} name={request.name}-{node} began=$(date +%s)",
        *([f"gpus={gpus}"] if request.gpus_per_node else []),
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
