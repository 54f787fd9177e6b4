"""The interface through which the host resizes a model, whatever its family."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from repro.case.load import LoadedCase
from repro.case.variant import Variant
from repro.protocol.records import CONTEXT_BYTES
from repro.registry import load
from repro.stack.interpreter import Interpreter
from repro.stack.lock import Lock, committed_lock
from repro.stack.spec import override, pinned_versions
from repro.utils.errors import CannotRun

_MAX_GLOO_PARAMETERS = 1e9
"""Parameters times ranks. gloo moves them through the host several times a step, so with more a step takes minutes."""


@dataclass(frozen=True)
class SizedModel(ABC):
    """A model whose sizes the host knows, at full size or downscaled.

    A family's row names a subclass as its `sizing`. A family without one always runs at its own size.
    """

    name: str
    """The model's name, as its library spells it."""
    overrides: dict[str, Any]
    """The changes that the worker makes to the named config: the case's own, and those of downscaling."""
    full: dict[str, Any]
    """The whole config as the case means it."""

    @classmethod
    @abstractmethod
    def load(cls, variant: Variant, versions: dict[str, str]) -> "SizedModel | None":
        """Return the variant's model at full size, or None if its sizes in these package versions are not known yet.

        Raise BadInput if the case names an unknown model, or has overrides that do not fit it.
        """

    @classmethod
    @abstractmethod
    def learn_sizes(cls, versions: dict[str, str], ask_worker: Callable[[str], str]) -> None:
        """Find out and cache what `load` lacked. `ask_worker` runs a worker command in the installed stack."""

    @property
    @abstractmethod
    def sized(self) -> dict[str, Any]:
        """The whole config as it will run."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """The number of layers at full size."""

    @property
    @abstractmethod
    def has_experts(self) -> bool:
        """Whether it is a mixture of experts, whose routing depends on the values."""

    @abstractmethod
    def with_depth(self, layers: int) -> "SizedModel":
        """Return the model with only its first layers."""

    @abstractmethod
    def for_cpu(self, variant: Variant, divisors: set[int]) -> "SizedModel":
        """Return the model downscaled for CPU ranks. Whether a size divides by each of `divisors` must not change."""

    @abstractmethod
    def gpu_sizes(self, variant: Variant, divisors: set[int]) -> Iterator["SizedModel"]:
        """Yield ever smaller versions of the model that still select the same GPU kernels."""

    @abstractmethod
    def estimate(self, variant: Variant) -> tuple[int, int]:
        """Return the number of parameters, and the bytes of a rank that trains it unsharded. No verdict uses these."""

    @abstractmethod
    def size_changes(self) -> list[str]:
        """Return how it was downscaled, as phrases such as "layers 32 -> 2"."""

    def lost_differences(self, other: "SizedModel") -> bool:
        """Return whether downscaling erased a difference between the two models' configs."""
        ours, theirs = self.sized, other.sized
        return any(self.full[key] != other.full[key] and ours[key] == theirs[key] for key in self.full.keys() & theirs)

    def for_one_gpu(self, variant: Variant, loaded: LoadedCase, free_bytes: int) -> "SizedModel":
        """Return the largest size at which all ranks fit on one GPU, or else the smallest there is.

        It must fit for every variant of the cell, so that they all train the same model.
        """
        sizes = [self, *self.gpu_sizes(variant, loaded.divisors)]
        fitting = (model for model in sizes if all(model._fits(peer, free_bytes) for peer in loaded.cell_of(variant)))
        return next(fitting, sizes[-1])

    def _fits(self, variant: Variant, free_bytes: int) -> bool:
        parameters, bytes_per_rank = self.estimate(variant)
        fits_in_memory = variant.ranks * (CONTEXT_BYTES + bytes_per_rank) <= 0.9 * free_bytes
        return fits_in_memory and (variant.ranks == 1 or variant.ranks * parameters <= _MAX_GLOO_PARAMETERS)


def sizing_of(variant: Variant) -> type[SizedModel] | None:
    """Return the class that sizes the variant's model, or None if its family has none."""
    return load(variant.family.sizing) if variant.family.sizing else None


def ask_worker(interpreter: Interpreter, command: str) -> str:
    """Run a worker command that writes one file, such as `catalogue`, and return the text of that file."""
    with interpreter.worker(command, "answer") as worker:
        done = subprocess.run(worker.arguments, cwd=worker.folder, env=worker.environment, capture_output=True)
        if done.returncode:
            raise CannotRun(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return (worker.folder / "answer").read_text(encoding="utf-8")


def check_models(loaded: LoadedCase) -> bool:
    """Check a case's locks and models without installing anything, and raise BadInput for a fault.

    Return False if some model could not be checked, because its sizes are not known until its stack is installed.
    """
    all_checked, locked_versions = True, cache(Lock.versions)
    for variant in loaded.variants:
        lock = committed_lock(variant.stack)
        if sizing := sizing_of(variant):
            versions = locked_versions(lock) if lock and not variant.pins else {}
            pinned = pinned_versions(override(variant.stack.spec.packages, variant.pins))
            if model := sizing.load(variant, versions | pinned):
                model.for_cpu(variant, loaded.divisors)
            all_checked &= model is not None
    return all_checked
