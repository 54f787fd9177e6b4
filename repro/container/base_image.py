"""What each stage of an image adds to /opt/repro, and how a stack is fitted to the base image.

An image is a base, one stage for each stack, one for `repro` itself (the runner) and optionally one for a case. A stage
states its small files and the inputs of its install cheaply, because its tag is computed from them. It probes the base
and installs its packages only when it is really built.
"""

import json
import re
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repro.container.docker_client import DockerDaemon
from repro.utils import paths
from repro.utils.errors import CannotRun

_GLIBC_TAGS = (17, 28, *range(31, 41))
"""The manylinux tags that uv can install for."""
_BUILT_WITH_TORCH = re.compile(r"torch|torchvision|torchaudio|(pytorch-)?triton|nvfuser.*|nvidia-.*|cuda-.*")


def built_with_torch(package: str) -> bool:
    """Return whether a package is torch, is compiled against torch, or is one of torch's CUDA libraries."""
    return _BUILT_WITH_TORCH.fullmatch(package) is not None


@dataclass(frozen=True)
class BaseImage:
    """The Python of a base image, as docker/scripts/probe.py describes it."""

    python: str
    """The major and minor version, such as 3.10."""
    machine: str
    glibc: str
    versions: dict[str, str]
    """The version of every installed package, by name."""
    torch_requires: list[str]
    """The requirements of the image's torch, if it has one."""

    @classmethod
    def probe(cls, daemon: DockerDaemon, image: str) -> "BaseImage":
        """Describe an image by running the probe in a container of it."""
        script = (paths.DOCKER / "scripts" / "probe.py").read_text(encoding="utf-8")
        return cls(**json.loads(daemon.output(image, ["python3", "-c", script], "run python3 in the base image")))

    @property
    def platform(self) -> str:
        """Return the newest `--python-platform` of uv whose wheels run on this image."""
        minor = int(self.glibc.split(".")[1]) if self.glibc else 0
        if minor < _GLIBC_TAGS[0]:
            raise CannotRun("the base image has no glibc of 2.17 or later, which torch needs")
        return f"{self.machine}-manylinux_2_{max(tag for tag in _GLIBC_TAGS if tag <= minor)}"

    def packages_to_keep(self, locked: dict[str, str]) -> list[str]:
        """Return the packages that must not be replaced by the `locked` versions if the base's torch is to work."""
        # A torch that was compiled against NumPy 1 cannot exchange arrays with NumPy 2.
        names = {name for name in self.versions if built_with_torch(name) or name == "numpy"}
        for requirement in map(Requirement, self.torch_requires):
            name = canonicalize_name(requirement.name)
            if name in locked and name in self.versions and not requirement.specifier.contains(locked[name], True):
                names.add(name)
        return sorted(names)
