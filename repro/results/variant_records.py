"""All the launches of one variant in one cell."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from repro.protocol import records
from repro.protocol.virtual_gpu import VirtualGpu
from repro.results.failures import Failure, first_failure
from repro.results.finding import Inconclusive
from repro.results.reader import LaunchRecords, PassRecords
from repro.results.run_spec import MEMORY, RERUN, UNLIMITED, VALUES, VariantRef, shallow_launch


class VariantRecords:
    def __init__(self, unit: VariantRef, folder: Path, card: int | None) -> None:
        """`card` is the size of the reporter's."""
        self.unit, self.name, self.card, self.folder = unit, unit.variant, card, folder / unit.label
        self.values = LaunchRecords(self.name, self.folder / VALUES)
        self.rerun = LaunchRecords(f"the rerun of {self.name}", self.folder / RERUN)
        self.memory = LaunchRecords(self.name, self.folder / MEMORY)
        self.unlimited = LaunchRecords(self.name, self.folder / UNLIMITED)

    @cached_property
    def shallow(self) -> list[LaunchRecords]:
        """Launches at reduced depths: planned, or made because the full depth was too much."""
        names = {*self.unit.launches, *(path.name for path in self.folder.glob(shallow_launch("*")))}
        return [LaunchRecords(self.name, self.folder / name) for name in sorted(names - {VALUES, RERUN, MEMORY})]

    @property
    def planned(self) -> list[LaunchRecords]:
        known = {each.folder.name: each for each in (self.values, self.rerun, self.memory, *self.shallow)}
        return [known[name] for name in self.unit.launches]

    @property
    def is_measured(self) -> bool:
        return bool(set(self.unit.launches) - {VALUES, RERUN})

    @property
    def measured(self) -> PassRecords:
        """The pass that memory and time are read from; the deepest, if the full depth is not at hand."""
        if self.memory.passes["main"].finished or not self.shallow:
            return self.memory.passes["main"]
        finished = [each.passes["main"] for each in self.shallow if each.passes["main"].finished]
        return max(finished, key=depth, default=self.shallow[0].passes["main"])

    @cached_property
    def virtual_gpu(self) -> VirtualGpu | None:
        """The virtual GPU on which it was measured, if it was."""
        with suppress(Inconclusive):
            return self.memory.job.virtual_gpu
        return None

    @cached_property
    def executors_missing(self) -> list[str]:
        """Asked for, and not installed. Recorded before training, so a launch that failed tells them too.

        Beside a virtual GPU, CPU ranks lack the GPU's executors as they do at scale cpu, and are not asked.
        """
        for launched in [self.memory] if self.virtual_gpu else self.planned:
            with suppress(Inconclusive):
                return launched.read(list[str], launched.rank_folders[0] / records.EXECUTORS_MISSING)
        return []

    @cached_property
    def out_of_memory(self) -> Failure | None:
        """How the full-size model ran out of GPU memory, if it did."""
        if MEMORY not in self.unit.launches or self.memory.passes["main"].finished:
            return None
        failure = first_failure(self.memory)
        return failure if failure.kind == "device_oom" else None


def depth(trained: PassRecords) -> int:
    return int(trained.job.model.config["n_layer"])
