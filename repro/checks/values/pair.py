"""A variant beside the reference, and what differs between them before any tolerance applies."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro.checks.evidence import Trained
from repro.checks.finding import Undecided
from repro.checks.sketched import MARGIN
from repro.checks.tensors import Logical, epsilon, spacing
from repro.contract.records import Snapshot


@dataclass(frozen=True)
class Pair:
    reference: Trained
    variant: Trained
    has_experts: bool = False

    @cached_property
    def shape_problems(self) -> list[str]:
        """Ways in which the variant's logical tensors are not the reference's."""
        problems: dict[str, str] = {}
        snapshots: tuple[Snapshot, ...] = ("start", "end")
        for snapshot in snapshots:
            ours, theirs = self.variant.snapshot(snapshot), self.reference.snapshot(snapshot)
            if not ours or not theirs:
                raise Undecided("the records hold no weights")
            for name in theirs | ours:
                if problem := self._shape_problem(ours.get(name), theirs.get(name)):
                    problems.setdefault(name, f"{name} {problem}")
        return list(problems.values())

    def _shape_problem(self, ours: Logical | None, theirs: Logical | None) -> str | None:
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
            raise Undecided(f"the tensors cannot be compared: {self.shape_problems[0]}")

    def require_same_steps(self) -> None:
        ours, theirs = self.variant.job.training.steps, self.reference.job.training.steps
        if ours != theirs:
            raise Undecided(f"{self.variant.name} trained for {ours} steps and {self.reference.name} for {theirs}")

    def different(self, snapshot: Snapshot) -> list[str]:
        """The tensors that are not equal. Across two dtypes, the coarser one's rounding is no difference."""
        ours, theirs = self.variant.snapshot(snapshot), self.reference.snapshot(snapshot)
        return [name for name in theirs if name in ours and not _equal(ours[name], theirs[name])]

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


def _equal(ours: Logical, theirs: Logical) -> bool:
    if ours.first.shape != theirs.first.shape:
        return False
    wanted, dtypes = theirs.replicas[0], {ours.first.dtype, theirs.first.dtype}
    if ours.sketched and theirs.sketched:
        first, rest = theirs.sketched[0], [*ours.sketched, *theirs.sketched[1:]]
        if len(dtypes) == 1:
            return first.finite and all(each.totals.checksum == first.totals.checksum for each in rest)
        if not all(each.distance(first) <= MARGIN * epsilon(*dtypes) * first.length for each in rest):
            return False
    if ours.first.stride != theirs.first.stride:
        raise Undecided(f"the records hold different samples of {ours.first.name}")
    slack = spacing(wanted, *dtypes) if len(dtypes) > 1 else 0.0
    return all(np.all(np.abs(copy - wanted) <= slack) for copy in [*ours.replicas, *theirs.replicas[1:]])
