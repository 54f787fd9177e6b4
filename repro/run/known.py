"""Reads the shipped stacks, catalogues and releases for the importer, which reads no file."""

from functools import cache, partial

from repro.base import paths
from repro.intake.known import Known
from repro.stack.catalogue import known_catalogue
from repro.stack.releases import shipped_releases
from repro.stack.spec import shipped_stack


def known() -> Known:
    stacks = sorted(map(shipped_stack, paths.shipped(paths.STACKS)), key=lambda each: each.spec.as_of)
    return Known(shipped_releases(), {each.name: each.spec for each in stacks}, cache(partial(known_catalogue, None)))
