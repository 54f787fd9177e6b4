"""The schema of a site file, which says where the ranks run. docs/sites.md describes every key."""

import re
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from repro.case.invariants import PositiveSize
from repro.case.schema import Variables
from repro.container.reference import Reference, check_reference
from repro.registry.launchers import LAUNCHERS, RUNTIMES, LauncherSpec, RuntimeSpec, launchers_taking
from repro.utils.schema import FORMAT, OneOf, Schema, key_error, parse
from repro.utils.yaml_file import read_yaml_file

UlimitName = Literal["core", "memlock", "nofile", "nproc", "stack"]
_ExtraArguments = list[Annotated[str, Field(pattern=r"^[^\x00]+$")]]


def _check_daemon_address(text: str) -> str:
    if not re.fullmatch(r"unix:///[^\x00\n]+|(tcp|ssh)://([\w.-]+@)?[\w.-]+(:\d{1,5})?", text):
        raise ValueError(f"{text!r} is not a Docker address; write ssh://USER@HOST, tcp://HOST:PORT or unix:///PATH")
    return text


def _check_repository(text: str) -> str:
    if "/" not in text or re.search(r"[:@]", text.partition("/")[2]):
        raise ValueError("name a repository and no tag, like registry.example/team/repro")
    return text


def _check_folder(text: str) -> str:
    if not re.fullmatch(r"/[^\x00\n]+", text):
        raise ValueError("give the absolute path of a folder that all nodes share")
    return text


class Host(Schema):
    """One entry of `hosts`: a machine whose Docker daemon runs one node."""

    shorthand = "engine"
    engine: Annotated[str, AfterValidator(_check_daemon_address)]
    """The address of the Docker daemon."""
    address: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The address at which the other nodes reach this machine, if that is not the host name in `engine`."""

    @property
    def reached_at(self) -> str:
        """The address at which the other nodes reach this machine."""
        return self.address or urlsplit(self.engine).hostname or "127.0.0.1"


class CommandOptions(Schema):
    """Further arguments for `docker run`, `sbatch` and `srun`."""

    docker: _ExtraArguments = []
    sbatch: _ExtraArguments = []
    srun: _ExtraArguments = []
    rehearsal: _ExtraArguments = []
    """Arguments for `sbatch` that only a rehearsal gets, after the others, such as a partition without GPUs."""


class Deadlines(Schema):
    """How many seconds the host waits for the nodes before it gives a launch up."""

    queue: PositiveFloat = 43200
    """The wait for a scheduler to allocate the nodes."""
    start: PositiveFloat = 900
    """The wait for every node's first message, which includes pulling the image."""
    silence: Annotated[float, Field(ge=5)] = 60
    """The wait for the next message from a node that has started."""


class Site(Schema):
    """A site file. With no keys, the ranks run on this machine in a virtual environment."""

    format: int = FORMAT
    runtime: Annotated[str, OneOf(RUNTIMES)] = "venv"
    launcher: Annotated[str, OneOf(LAUNCHERS)] = "local"
    base_image: Reference | None = None
    image: str | None = None
    registry: Annotated[Reference, AfterValidator(_check_repository)] | None = None
    squashfs_folder: Annotated[str, AfterValidator(_check_folder)] | None = None
    hosts: list[Host] = []
    gpus_per_node: Annotated[int, Field(ge=0, le=4096)] | None = None
    gpu_memory: PositiveSize | None = None
    ulimits: dict[UlimitName, Annotated[int, Field(ge=-1)] | None] = {}
    env: Variables = {}
    options: CommandOptions = Field(default_factory=CommandOptions)
    deadlines: Deadlines = Field(default_factory=Deadlines)

    @property
    def launcher_spec(self) -> LauncherSpec:
        """The registry's row for the site's launcher."""
        return LAUNCHERS[self.launcher]

    @property
    def runtime_spec(self) -> RuntimeSpec:
        """The registry's row for the site's runtime."""
        return RUNTIMES[self.runtime]

    @property
    def in_containers(self) -> bool:
        """Whether the ranks run in containers."""
        return self.runtime_spec.in_containers

    @property
    def has_nodes(self) -> bool:
        """Whether the ranks can be spread over several nodes. Otherwise they are all children of the host."""
        return self.in_containers or self.launcher_spec.is_remote

    @property
    def idle_keys(self) -> list[str]:
        """The keys that the file sets, and that are allowed but have no effect on a run with this runtime."""
        runtime = self.runtime_spec
        used = {"base_image": runtime.in_containers, "registry": runtime.in_containers, "ulimits": runtime.uses_docker}
        used["squashfs_folder"] = runtime.takes_image_file
        return [key for key, is_used in used.items() if getattr(self, key) and not is_used]

    @model_validator(mode="after")
    def _check_keys_together(self) -> "Site":
        self._check_launcher_takes_runtime()
        self._check_keys_apply("launcher", LAUNCHERS)
        self._check_keys_apply("runtime", RUNTIMES)
        self._check_hosts()
        if self.image is not None:
            try:
                check_image(self.image, self.runtime)
            except ValueError as error:
                raise key_error("image", f"image: {error}") from None
        return self

    def _check_launcher_takes_runtime(self) -> None:
        """Refuse a pair that does not go together. If the runtime has only one launcher, suggest that launcher."""
        launchers = launchers_taking(self.runtime_spec)
        if self.launcher_spec in launchers:
            return
        if len(launchers) == 1:
            raise key_error("runtime", f"the runtime {self.runtime} needs `launcher: {launchers[0].name}`")
        runtimes = " or ".join(f"`runtime: {runtime.name}`" for runtime in self.launcher_spec.runtimes)
        raise key_error("launcher", f"the launcher {self.launcher} needs {runtimes}")

    def _check_keys_apply(self, choice: str, table: Mapping[str, LauncherSpec | RuntimeSpec]) -> None:
        """Refuse a key that some rows of the table take, unless the site's `choice` names one of those rows."""
        for key in [key for row in table.values() for key in row.site_keys]:
            if attrgetter(key)(self) and key not in table[getattr(self, choice)].site_keys:
                needed = " or ".join(f"`{choice}: {name}`" for name, row in table.items() if key in row.site_keys)
                raise key_error(key.partition(".")[0], f"`{key}` needs {needed}")

    def _check_hosts(self) -> None:
        if self.launcher_spec.lists_hosts and not self.hosts:
            raise key_error("launcher", "list a Docker daemon for each node under `hosts`")
        on_loopback = [host.engine for host in self.hosts if host.reached_at in ("127.0.0.1", "localhost")]
        if 0 < len(on_loopback) < len(self.hosts):
            raise key_error("hosts", f"give {on_loopback[0]} an `address` at which the other hosts can reach it")


def check_image(text: str, runtime: str) -> str:
    """Return `text` if it names an image that the runtime can use, and otherwise raise `ValueError`."""
    is_file = RUNTIMES[runtime].takes_image_file and re.fullmatch(r"/[^\x00\n]+", text)
    return text if is_file else check_reference(text)


def load_site(path: Path | None) -> Site:
    """Read and validate a site file. With no path, return the default site."""
    return Site() if path is None else parse(Site, read_yaml_file(path))
