"""What a launcher is asked to do, and what it provides."""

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
from repro.stack.interpreter import InstalledStack, Interpreter


@dataclass(frozen=True)
class InImage:
    """A stack inside an image."""

    reference: str
    key: str


@dataclass(frozen=True)
class LaunchRequest:
    job: Job
    folder: Path
    nodes: int
    stack: Interpreter | InImage
    env: dict[str, str]
    timeout: float
    site: Site
    gpus: tuple[str, ...] = ()
    """Those of this machine, for nodes that share it."""

    @property
    def name(self) -> str:
        """Of its job, its network and its containers. No two launches have one folder."""
        return "repro-" + hashlib.sha256(f"{socket.gethostname()}:{self.folder.resolve()}".encode()).hexdigest()[:12]

    @property
    def ranks_per_node(self) -> int:
        return self.job.processes // self.nodes

    @property
    def gpus_per_node(self) -> int:
        return 0 if not self.job.uses_real_gpu else self.ranks_per_node if self.job.backend == "nccl" else 1

    def variables_of(self, node: int) -> dict[str, str]:
        own = ",".join(self.gpus[node * self.gpus_per_node : (node + 1) * self.gpus_per_node])
        return job_variables(self.job, self.env) | ({"CUDA_VISIBLE_DEVICES": own} if own else {})


class LaunchObserver(Protocol):
    @property
    def stop(self) -> threading.Event: ...

    def entered(self, event: records.Event) -> None:
        """The lowest rank's latest phase."""

    def say(self, text: str) -> None: ...

    def found(self, installed: InstalledStack) -> None:
        """What the nodes found in their image."""


@dataclass(frozen=True)
class Launcher:
    launch: Callable[[LaunchRequest, LaunchObserver], None]
    """However it ends, `stop` included, the launch's record is written and nothing of it is left running."""
    commands: Callable[[LaunchRequest], str]
    """What `launch` would run, for a shell."""
    unavailable: Callable[[Site], str | None]
    """Why it cannot be used from this machine."""
