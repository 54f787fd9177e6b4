from functools import cache, partial

from repro.importer.environment import ReleaseIndex
from repro.models.litgpt.catalogue import known_catalogue
from repro.stack.releases import shipped_releases
from repro.stack.spec import shipped_stack
from repro.utils import paths


def load_release_index() -> ReleaseIndex:
    """Read the shipped releases, stacks and model catalogues. These are the only files that the importer reads."""
    stacks = sorted(map(shipped_stack, paths.shipped(paths.STACKS)), key=lambda stack: stack.spec.as_of)
    specs = {stack.name: stack.spec for stack in stacks}
    return ReleaseIndex(shipped_releases(), specs, cache(partial(known_catalogue, None)))
