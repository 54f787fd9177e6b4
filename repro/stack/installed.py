"""What one of our images holds, as seen from inside it or as its nodes tell it."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from repro.base import paths
from repro.contract.records import Image
from repro.stack.interpreter import Interpreter
from repro.stack.lock import digest, header
from repro.stack.spec import StackSpec

ROOT = PurePosixPath("/opt/repro")
"""Inside an image. It is laid out like a checkout."""
IMAGE = "image.json"
ARGUMENTS = "arguments.json"
"""Those with which the image runs its case."""


@dataclass(frozen=True)
class Installed:
    """`stacks/KEY/stack.json`."""

    key: str
    lock: str
    versions: dict[str, str]
    kept: list[str]
    """The packages that are the base image's and not the lock's."""
    own_base: bool
    """The base is the one that the stack names."""
    moved: list[str]
    """What pins changed in the lock."""
    environment: dict[str, str]

    @property
    def interpreter(self) -> Interpreter:
        return Interpreter(Path(stack_folder(self.key), "bin", "python"), True, self.environment)


def stack_key(spec: StackSpec, pins: list[str], pinned_torch: bool) -> str:
    """Names what was asked for, so that it can be looked up in an image without resolving anything."""
    return digest(header(spec), *sorted(pins), str(pinned_torch))


def stack_folder(key: str) -> PurePosixPath:
    return ROOT / "stacks" / key


def this_image() -> Image | None:
    """The image that we are running in, if it is one of ours."""
    path = paths.PACKAGE.parent / IMAGE
    return Image(**json.loads(path.read_bytes())) if path.parent == Path(ROOT) and path.exists() else None


def installed_stack(key: str) -> Installed | None:
    path = Path(stack_folder(key), "stack.json")
    return Installed(**json.loads(path.read_bytes())) if this_image() and path.exists() else None
