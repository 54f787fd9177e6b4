"""What the importer may take as published.

Reads the shipped stacks, catalogues and releases for the importer, which reads no file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from repro.models.litgpt.catalogue import Catalogue, known_catalogue
from repro.stack.releases import Releases, shipped_releases
from repro.stack.spec import StackSpec, package_name, pinned_version, shipped_stack
from repro.utils import paths


@dataclass(frozen=True)
class ReleaseIndex:
    releases: Releases
    stacks: dict[str, StackSpec]
    """The shipped ones, the oldest first."""
    catalogue: Callable[[str], Catalogue | None]
    """By LitGPT's version."""

    @property
    def shipped_catalogues(self) -> list[Catalogue | None]:
        pins = (each for stack in self.stacks.values() for each in stack.packages if package_name(each) == "litgpt")
        return [self.catalogue(pinned_version(each) or "") for each in pins]


def load_release_index() -> ReleaseIndex:
    stacks = sorted(map(shipped_stack, paths.shipped(paths.STACKS)), key=lambda each: each.spec.as_of)
    return ReleaseIndex(
        shipped_releases(), {each.name: each.spec for each in stacks}, cache(partial(known_catalogue, None))
    )
