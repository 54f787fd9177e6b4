"""A variant beside the reference, and what differs between them before any tolerance applies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro.analysis.calibration import NoiseFloor
from repro.analysis.precision import coarsest
from repro.protocol.records import Snapshot, Stage
from repro.results.finding import Inconclusive
from repro.results.history import in_order
from repro.results.reader import PassRecords
from repro.results.tensors import MARGIN, FullTensor, epsilon, spacing


@dataclass(frozen=True)
class Comparison:
    reference: PassRecords
    variant: PassRecords
    has_experts: bool = False
    calibration: Callable[[], NoiseFloor | str] = lambda: "this run was not calibrated"
    """That of the cell's reference, or why there is none."""

    @cached_property
    def yardstick(self) -> NoiseFloor | None:
        found = self.calibration()
        alike = self.reference.dtype == self.variant.dtype
        return (
            found if isinstance(found, NoiseFloor) and alike and self.variant.dtype == found.reference.dtype else None
        )

    @property
    def precision(self) -> str:
        if self.yardstick:
            return self.yardstick.precision
        found = self.calibration()
        autocast = None if isinstance(found, str) else found.record.autocast
        return coarsest("cpu", self.reference.dtype, self.variant.dtype, autocast)

    @property
    def routes(self) -> bool:
        """Rounding can make it pick otherwise, which changes far more than rounding does."""
        found = self.calibration()
        return self.has_experts or (isinstance(found, NoiseFloor) and found.record.routes)

    @property
    def steps_compared(self) -> int:
        """How many have a history on both sides."""
        steps = min(self.reference.history.steps, self.variant.history.steps)
        return min(steps, self.yardstick.steps) if self.yardstick else steps

    def in_order(self, names: Iterable[str], stage: Stage) -> list[str]:
        found = self.calibration()
        if isinstance(found, str):
            return in_order(names, stage, [self.reference.history, self.variant.history])
        sides = (self.reference, self.variant, found.precise)
        return in_order(names, stage, (each.history for each in sides), found.record.order)

    @cached_property
    def shape_problems(self) -> list[str]:
        """Ways in which the variant's logical tensors are not the reference's."""
        problems: dict[str, str] = {}
        snapshots: tuple[Snapshot, ...] = ("start", "end")
        for snapshot in snapshots:
            ours, theirs = self.variant.snapshot(snapshot), self.reference.snapshot(snapshot)
            if not ours or not theirs:
                raise Inconclusive("the records hold no weights")
            for name in theirs | ours:
                if problem := self._shape_problem(ours.get(name), theirs.get(name)):
                    problems.setdefault(name, f"{name} {problem}")
        return list(problems.values())

    def _shape_problem(self, ours: FullTensor | None, theirs: FullTensor | None) -> str | None:
        if ours is None or theirs is None:
            return f"exists only in {(self.reference if ours is None else self.variant).name}"
        if ours.first.shape != theirs.first.shape:
            return f"is {ours.first.shape}, and {theirs.first.shape} in {self.reference.name}"
        return ours.defect or (theirs.defect and f"{theirs.defect} in {self.reference.name}")

    @property
    def basis(self) -> str:
        """What the comparison rests on, where that is not every element."""
        tensors = self.reference.snapshot("end").values()
        if any(tensor.sketched for tensor in tensors):
            return "; from samples and sketches"
        return "; from a sample of the elements" * any(tensor.first.stride > 1 for tensor in tensors)

    def require_same_shapes(self) -> None:
        if self.shape_problems:
            raise Inconclusive(f"the tensors cannot be compared: {self.shape_problems[0]}")

    def require_same_steps(self) -> None:
        ours, theirs = self.variant.job.training.steps, self.reference.job.training.steps
        if ours != theirs:
            raise Inconclusive(f"{self.variant.name} trained for {ours} steps and {self.reference.name} for {theirs}")

    def different(self, snapshot: Snapshot) -> list[str]:
        """The tensors that are not equal. Across two dtypes, the coarser one's rounding is no difference."""
        ours, theirs = self.variant.snapshot(snapshot), self.reference.snapshot(snapshot)
        return [name for name in theirs if name in ours and not equal(ours[name], theirs[name])]

    @cached_property
    def first_step_with_other_data(self) -> int | None:
        for ours, theirs in zip(self.variant.steps, self.reference.steps, strict=False):
            samples = [sorted(sample for rank in step for sample in rank.samples) for step in (ours, theirs)]
            if samples[0] != samples[1]:
                return ours[0].step
        return None

    @cached_property
    def began_alike(self) -> bool:
        """One model, one start and the same batches: any difference arose in training."""
        return not (self.shape_problems or self.different("start") or self.first_step_with_other_data)


def equal(ours: FullTensor, theirs: FullTensor) -> bool:
    if ours.first.shape != theirs.first.shape:
        return False
    wanted, dtypes = theirs.replicas[0], {ours.first.dtype, theirs.first.dtype}
    if ours.sketched and theirs.sketched:
        first, rest = theirs.sketched[0], [*ours.sketched, *theirs.sketched[1:]]
        if len(dtypes) == 1:
            return all(each.totals.checksum == first.totals.checksum for each in rest)
        if not all(each.distance(first) <= MARGIN * epsilon(*dtypes) * first.length for each in rest):
            return False
    if ours.first.stride != theirs.first.stride:
        raise Inconclusive(f"the records hold different samples of {ours.first.name}")
    slack = spacing(wanted, *dtypes) if len(dtypes) > 1 else 0.0
    with np.errstate(invalid="ignore"):  # A mask has infinities.
        copies = [*ours.replicas, *theirs.replicas[1:]]
        return all(np.all((copy == wanted) | (np.abs(copy - wanted) <= slack)) for copy in copies)
