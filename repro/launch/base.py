"""The interface between a run and a launcher: the request, the progress callbacks, and the launcher itself.

`launcher_of` finds the code of a site's launcher through its row in the registry.
"""

import hashlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from repro.launch.ranks import job_variables
from repro.launch.site import Site
from repro.protocol import records
from repro.protocol.job import Job
from repro.registry import load
from repro.stack.interpreter import InstalledStack, Interpreter

_INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


@dataclass(frozen=True)
class InImage:
    """A stack that is installed inside a container image."""

    reference: str
    """The name by which the nodes find the image."""
    key: str
    """The key of the stack, which tells it from any others in that image."""


@dataclass(frozen=True)
class LaunchRequest:
    """Everything that a launcher needs to start the ranks of one job."""

    job: Job
    folder: Path
    """The folder on the host that receives the launch's records."""
    nodes: int
    stack: Interpreter | InImage
    env: dict[str, str]
    """The environment variables that the site and the case set for the ranks."""
    timeout: float
    """The number of seconds that the ranks may go without entering a new phase."""
    site: Site
    gpus: tuple[str, ...] = ()
    """The ids of this machine's GPUs, which are divided among the nodes if those all run here."""
    in_sandbox: bool = False
    """Whether the case's code is a stranger's, and must be kept from the user's files, variables and network."""

    @property
    def name(self) -> str:
        """The name of the launch's Slurm job, network and containers. It is unique because the folder is."""
        return "repro-" + hashlib.sha256(f"{socket.gethostname()}:{self.folder.resolve()}".encode()).hexdigest()[:12]

    @property
    def image(self) -> str:
        """The name of the image in which the ranks run. Only a site with containers has one."""
        assert isinstance(self.stack, InImage), "a site with containers has its stacks in images"
        return self.stack.reference

    @property
    def ranks_per_node(self) -> int:
        """The number of rank processes on each node."""
        return self.job.processes // self.nodes

    @property
    def gpus_per_node(self) -> int:
        """The number of GPUs that each node needs. With NCCL each rank has its own, and otherwise they share one."""
        if not self.job.uses_real_gpu:
            return 0
        return self.ranks_per_node if self.job.backend == "nccl" else 1

    def ranks_of(self, node: int) -> range:
        """Return the global ranks that run on a node."""
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    def variables_of(self, node: int) -> dict[str, str]:
        """Return the environment variables of a node's ranks, including the node's share of this machine's GPUs."""
        gpus = self.gpus[node * self.gpus_per_node : (node + 1) * self.gpus_per_node]
        stated = self.env
        if self.site.runtime_spec.uses_docker and not (self.nodes > 1 and self.site.launcher_spec.is_remote):
            # Such a container has a network of its own, without the machine's interfaces.
            stated = {name: value for name, value in stated.items() if name not in _INTERFACE_VARIABLES}
        return job_variables(self.job, stated) | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})


class LaunchObserver(Protocol):
    """Receives the progress of a launch, and can interrupt it."""

    @property
    def stop(self) -> threading.Event:
        """An event that is set when the launch must end early, as on Ctrl-C."""

    def entered(self, event: records.Event) -> None:
        """Take note of the latest phase of the lowest rank that has entered any."""

    def say(self, text: str) -> None:
        """Show the user a line of text."""

    def found(self, installed: InstalledStack) -> None:
        """Take note of the stack that a node found in its image, which the host may be unable to inspect itself."""


@dataclass(frozen=True)
class Launcher:
    """The three functions that a launcher provides."""

    launch: Callable[[LaunchRequest, LaunchObserver], None]
    """Run the launch to its end. However it ends, write its `LaunchRecord` and leave nothing of it running."""
    commands: Callable[[LaunchRequest], str]
    """Return the shell commands that `launch` would run, for `--dry-run`."""
    unavailable: Callable[[Site], str | None]
    """Return why the launcher cannot be used from this machine, or None if it can."""


def launcher_of(site: Site) -> Launcher:
    """Import and return the launcher that starts the ranks on a site."""
    spec = site.launcher_spec
    launcher: Launcher = load(spec.container_code if spec.container_code and site.in_containers else spec.code)
    return launcher
