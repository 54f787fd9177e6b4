"""The checks of a case that reading it leaves: its locks, and its models against LitGPT's catalogue."""

from functools import cache

from repro.case.load import LoadedCase
from repro.models.litgpt.catalogue import known_catalogue
from repro.models.litgpt.downscale import CPU
from repro.models.litgpt.model import full_model, shrunk_model
from repro.stack.lock import Lock, committed_lock
from repro.stack.spec import override, pinned_versions


def check_models(loaded: LoadedCase) -> bool:
    """Raises BadInput. Returns False if a model could not be checked, since its LitGPT's catalogue is not at hand."""
    checked, locked = True, cache(Lock.versions)
    for variant in loaded.variants:
        lock = committed_lock(variant.stack)
        if variant.source.kind != "litgpt":
            continue
        litgpt = pinned_versions(override(variant.stack.spec.packages, variant.pins)).get("litgpt")
        if lock and not (litgpt or variant.pins):
            litgpt = locked(lock).get("litgpt")
        if catalogue := known_catalogue(variant.stack, litgpt):
            shrunk_model(full_model(variant, catalogue), variant, loaded.divisors, CPU)
        checked &= catalogue is not None
    return checked
