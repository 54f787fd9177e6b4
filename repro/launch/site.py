"""A site file: where things run. docs/sites.md describes it."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from repro.case.invariants import PositiveSize
from repro.case.schema import Variables
from repro.container.reference import Reference, check_reference
from repro.registry.launchers import LAUNCHERS, RUNTIMES, LauncherSpec, RuntimeSpec
from repro.utils.schema import FORMAT, OneOf, Schema, key_error, parse
from repro.utils.yaml_file import read_yaml_file

Runtime = Annotated[str, OneOf(RUNTIMES)]
LauncherName = Annotated[str, OneOf(LAUNCHERS)]
Limit = Literal["core", "memlock", "nofile", "nproc", "stack"]
Words = list[Annotated[str, Field(pattern=r"^[^\x00]+$")]]


def _check_engine(text: str) -> str:
    if not re.fullmatch(r"unix:///[^\x00\n]+|(tcp|ssh)://([\w.-]+@)?[\w.-]+(:\d{1,5})?", text):
        raise ValueError(f"{text!r} is not an engine's address; write ssh://USER@HOST, tcp://HOST:PORT or unix:///PATH")
    return text


def _check_repository(text: str) -> str:
    if "/" not in text or re.search(r"[:@]", text.partition("/")[2]):
        raise ValueError("name a repository and no tag, like registry.example/team/repro")
    return text


class Host(Schema):
    shorthand = "engine"
    engine: Annotated[str, AfterValidator(_check_engine)]
    address: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """Where the other nodes reach it. By default the engine's host."""

    @property
    def reached_at(self) -> str:
        return self.address or urlsplit(self.engine).hostname or "127.0.0.1"


class CommandOptions(Schema):
    """Further arguments for these commands."""

    docker: Words = []
    sbatch: Words = []
    srun: Words = []


class Deadlines(Schema):
    """In seconds."""

    queue: PositiveFloat = 43200
    start: PositiveFloat = 900
    silence: Annotated[float, Field(ge=5)] = 60


class Site(Schema):
    format: int = FORMAT
    runtime: Runtime = "venv"
    launcher: LauncherName = "local"
    base_image: Reference | None = None
    image: str | None = None
    registry: Annotated[Reference, AfterValidator(_check_repository)] | None = None
    hosts: list[Host] = []
    gpus_per_node: Annotated[int, Field(ge=0, le=4096)] | None = None
    gpu_memory: PositiveSize | None = None
    ulimits: dict[Limit, Annotated[int, Field(ge=-1)] | None] = {}
    env: Variables = {}
    options: CommandOptions = Field(default_factory=CommandOptions)
    deadlines: Deadlines = Field(default_factory=Deadlines)

    @property
    def launcher_spec(self) -> LauncherSpec:
        return LAUNCHERS[self.launcher]

    @property
    def runtime_spec(self) -> RuntimeSpec:
        return RUNTIMES[self.runtime]

    @property
    def in_containers(self) -> bool:
        return self.runtime in ("docker", "pyxis")

    @property
    def has_nodes(self) -> bool:
        """Otherwise all ranks are children of the host."""
        return self.in_containers or self.launcher != "local"

    @property
    def idle_keys(self) -> list[str]:
        """Stated, and of no use to a run on this runtime."""
        used = {"base_image": self.in_containers, "registry": self.in_containers, "ulimits": self.runtime == "docker"}
        return [key for key, of_use in used.items() if getattr(self, key) and not of_use]

    @model_validator(mode="after")
    def _check_choices(self) -> "Site":
        slurm = self.launcher == "slurm"
        for key, broken, message in (
            ("runtime", self.runtime == "pyxis" and not slurm, "pyxis is a part of Slurm; set `launcher: slurm`"),
            ("launcher", self.launcher == "hosts" and self.runtime != "docker", "hosts needs `runtime: docker`"),
            ("launcher", self.launcher == "hosts" and not self.hosts, "list the engines under `hosts`"),
            ("hosts", self.hosts and self.launcher != "hosts", "`hosts` needs `launcher: hosts`"),
            ("image", self.image and not self.in_containers, "`image` needs the runtime docker or pyxis"),
            ("options", self.options.docker and self.runtime != "docker", "docker's options need `runtime: docker`"),
            ("options", (self.options.sbatch or self.options.srun) and not slurm, "these need `launcher: slurm`"),
        ):
            if broken:
                raise key_error(key, message)
        here = [host.engine for host in self.hosts if host.reached_at in ("127.0.0.1", "localhost")]
        if 0 < len(here) < len(self.hosts):
            raise key_error("hosts", f"give {here[0]} an `address` at which the other hosts can reach it")
        if self.image is not None:
            try:
                check_image(self.image, self.runtime)
            except ValueError as error:
                raise key_error("image", f"image: {error}") from None
        return self


def check_image(text: str, runtime: Runtime) -> str:
    """pyxis also takes the path of a squashfs file."""
    return text if runtime == "pyxis" and re.fullmatch(r"/[^\x00\n]+", text) else check_reference(text)


def load_site(path: Path | None) -> Site:
    return Site() if path is None else parse(Site, read_yaml_file(path))
