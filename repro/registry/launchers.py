"""The launchers and runtimes that a site file can name.

A launcher decides on which machines the ranks start, and a runtime decides where their packages come from. A new
launcher is a file in `repro/launch/launchers/` and a row here.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuntimeSpec:
    """Where the packages of a stack live while the ranks run."""

    name: str
    wrapper: str
    """The import path of the function that wraps a node's command for a batch script."""
    site_keys: tuple[str, ...] = ()
    """The keys of a site file that it takes. A key that any row lists is refused unless a chosen row lists it."""
    in_containers: bool = False
    """The ranks run in containers, from an image that holds the stack."""
    uses_docker: bool = False
    """A Docker daemon on each node runs the containers. Otherwise the nodes pull their image from a registry."""
    is_current_interpreter: bool = False
    """The ranks use the interpreter that runs `repro`, and nothing is installed."""
    takes_image_file: bool = False
    """The image may also be the absolute path of a squashfs file."""
    srun_option: str | None = None
    """If the runtime is a Slurm plugin, an option that it adds to `srun`, and which shows that it is installed."""

    @property
    def installs_venv(self) -> bool:
        """Whether each stack is installed into a virtual environment in the cache."""
        return not (self.in_containers or self.is_current_interpreter)


VENV_RUNTIME = RuntimeSpec("venv", "repro.launch.runtimes:without_container")
CURRENT_RUNTIME = RuntimeSpec("current", "repro.launch.runtimes:without_container", is_current_interpreter=True)
DOCKER_RUNTIME = RuntimeSpec(
    name="docker",
    wrapper="repro.launch.runtimes:in_docker",
    site_keys=("image", "options.docker"),
    in_containers=True,
    uses_docker=True,
)
PYXIS_RUNTIME = RuntimeSpec(
    name="pyxis",
    wrapper="repro.launch.runtimes:in_pyxis",
    site_keys=("image",),
    in_containers=True,
    takes_image_file=True,
    srun_option="--container-image",
)

RUNTIMES = {runtime.name: runtime for runtime in (VENV_RUNTIME, CURRENT_RUNTIME, DOCKER_RUNTIME, PYXIS_RUNTIME)}


@dataclass(frozen=True)
class LauncherSpec:
    """What starts the ranks of a launch, and on which machines."""

    name: str
    code: str
    """The import path of its `Launcher`."""
    when_available: str
    """What `repro doctor` says of it if it can be used."""
    runtimes: tuple[RuntimeSpec, ...] = (VENV_RUNTIME, CURRENT_RUNTIME)
    """The runtimes that it takes. `repro doctor` tries it with the first."""
    site_keys: tuple[str, ...] = ()
    """The keys of a site file that it takes. A key that any row lists is refused unless a chosen row lists it."""
    container_code: str | None = None
    """The import path of another `Launcher`, which is used instead if the ranks run in containers."""
    is_remote: bool = False
    """The ranks run on other machines than this one."""
    is_scheduler: bool = False
    """It queues each launch and gives it GPUs of its own. The host cannot reach the nodes' Docker daemons."""

    @property
    def lists_hosts(self) -> bool:
        """Whether the site file lists the machines under `hosts`, so that a run can have no more nodes than that."""
        return "hosts" in self.site_keys


_ROWS = [
    LauncherSpec(
        name="local",
        code="repro.launch.launchers.local:LAUNCHER",
        when_available="starts ranks, or containers as nodes, on this machine",
        runtimes=(VENV_RUNTIME, CURRENT_RUNTIME, DOCKER_RUNTIME),
        container_code="repro.launch.launchers.docker_hosts:LAUNCHER",
    ),
    LauncherSpec(
        name="hosts",
        code="repro.launch.launchers.docker_hosts:LAUNCHER",
        when_available="every Docker daemon answers",
        runtimes=(DOCKER_RUNTIME,),
        site_keys=("hosts",),
        is_remote=True,
    ),
    LauncherSpec(
        name="slurm",
        code="repro.launch.launchers.slurm:LAUNCHER",
        when_available="the Slurm controller answers",
        runtimes=(VENV_RUNTIME, CURRENT_RUNTIME, DOCKER_RUNTIME, PYXIS_RUNTIME),
        site_keys=("options.sbatch", "options.srun", "options.rehearsal"),
        is_remote=True,
        is_scheduler=True,
    ),
]

LAUNCHERS = {launcher.name: launcher for launcher in _ROWS}


def launchers_taking(runtime: RuntimeSpec) -> list[LauncherSpec]:
    """Return the launchers that can be used with a runtime."""
    return [launcher for launcher in LAUNCHERS.values() if runtime in launcher.runtimes]
