"""Joins the records of the launch that saved a checkpoint and of the one that resumed, as if they were one training."""

from functools import cached_property

from repro.protocol import records
from repro.results.history import History
from repro.results.reader import PassRecords
from repro.results.tensors import FullTensor


class InterruptedRecords(PassRecords):
    """A training from step 1, of which `saved` has the steps up to the checkpoint and `resumed` the others."""

    def __init__(self, saved: PassRecords, resumed: PassRecords) -> None:
        super().__init__(resumed.parent, resumed.role)
        self._saved, self._resumed = saved, resumed

    @cached_property
    def steps(self) -> list[list[records.Step]]:
        return self._saved.steps + self._resumed.steps

    @property
    def draw_checksum(self) -> int:
        return self._saved.draw_checksum + self._resumed.draw_checksum

    def _read_history(self) -> History:
        return self._saved.history.continued_by(self._resumed.history)

    def snapshot(self, name: records.Snapshot) -> dict[str, FullTensor]:  # type: ignore[override]
        return (self._saved if name in ("start", "buffers", "gradients") else self._resumed).snapshot(name)
