"""What a base image has, and so what of a lock goes on top of it."""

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
    """Whether the package is torch, is compiled against it, or is one of its CUDA libraries."""
    return _BUILT_WITH_TORCH.fullmatch(package) is not None


@dataclass(frozen=True)
class BaseImage:
    python: str
    machine: str
    glibc: str
    versions: dict[str, str]
    torch_requires: list[str]

    @classmethod
    def probe(cls, engine: DockerDaemon, image: str) -> "BaseImage":
        script = (paths.DOCKER / "scripts" / "probe.py").read_text(encoding="utf-8")
        return cls(**json.loads(engine.output(image, ["python3", "-c", script], "run python3 in the base image")))

    @property
    def platform(self) -> str:
        minor = int(self.glibc.split(".")[1]) if self.glibc else 0
        if minor < _GLIBC_TAGS[0]:
            raise CannotRun("the base image has no glibc of 2.17 or later, which torch needs")
        return f"{self.machine}-manylinux_2_{max(tag for tag in _GLIBC_TAGS if tag <= minor)}"

    def keeps(self, locked: dict[str, str]) -> list[str]:
        """The packages that must stay the base's for its torch to work."""
        # A torch that was compiled against NumPy 1 cannot exchange arrays with NumPy 2.
        names = {name for name in self.versions if built_with_torch(name) or name == "numpy"}
        for requirement in map(Requirement, self.torch_requires):
            name = canonicalize_name(requirement.name)
            if name in locked and name in self.versions and not requirement.specifier.contains(locked[name], True):
                names.add(name)
        return sorted(names)
