"""The launchers and runtimes that a site file can name. A new launcher is a file and a row of `LAUNCHERS`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuntimeSpec:
    """Where the packages of a stack live while the ranks run."""

    name: str
    in_containers: bool = False
    uses_docker: bool = False
    """A Docker daemon on each node runs the containers. Otherwise the nodes pull their image from a registry."""
    is_current_interpreter: bool = False
    """The ranks use the interpreter that runs `repro`, and nothing is installed."""

    @property
    def installs_venv(self) -> bool:
        """Whether each stack is installed into a virtual environment in the cache."""
        return not (self.in_containers or self.is_current_interpreter)


@dataclass(frozen=True)
class LauncherSpec:
    """What starts the ranks of a launch, and on which machines."""

    name: str
    is_remote: bool = False
    """The ranks run on other machines than this one."""
    lists_hosts: bool = False
    """The site file lists those machines under `hosts`, so a run can have no more nodes than that."""
    is_scheduler: bool = False
    """It queues each launch and gives it GPUs of its own. The host cannot reach the nodes' Docker daemons."""


DOCKER_RUNTIME = RuntimeSpec("docker", in_containers=True, uses_docker=True)

RUNTIMES = {
    runtime.name: runtime
    for runtime in [
        RuntimeSpec("venv"),
        RuntimeSpec("current", is_current_interpreter=True),
        DOCKER_RUNTIME,
        RuntimeSpec("pyxis", in_containers=True),
    ]
}

_ROWS = [
    LauncherSpec("local"),
    LauncherSpec("hosts", is_remote=True, lists_hosts=True),
    LauncherSpec("slurm", is_remote=True, is_scheduler=True),
]

LAUNCHERS = {launcher.name: launcher for launcher in _ROWS}
