"""What the importer may take as published."""

from collections.abc import Callable
from dataclasses import dataclass

from repro.stack.catalogue import Catalogue
from repro.stack.releases import Releases
from repro.stack.spec import StackSpec, package_name, pinned_version


@dataclass(frozen=True)
class Known:
    releases: Releases
    stacks: dict[str, StackSpec]
    """The shipped ones, the oldest first."""
    catalogue: Callable[[str], Catalogue | None]
    """By LitGPT's version."""

    @property
    def shipped_catalogues(self) -> list[Catalogue | None]:
        pins = (each for stack in self.stacks.values() for each in stack.packages if package_name(each) == "litgpt")
        return [self.catalogue(pinned_version(each) or "") for each in pins]
