"""All that a pass recorded of its weights and gradients, in the order in which it happened."""

from collections.abc import Iterator

from repro.protocol.records import Stage
from repro.results.finding import Inconclusive
from repro.results.history import HistoryRow, in_order
from repro.results.reader import PassRecords


def stages(trained: PassRecords) -> Iterator[tuple[int, Stage, list[HistoryRow]]]:
    history = trained.history
    if not history.steps:
        raise Inconclusive(f"the records of {trained.name} have no history")
    order: tuple[Stage, ...] = ("forward", "gradients", "update")
    for step in range(history.steps + 1):
        for stage in order if step else order[2:]:
            rows = history.at(step, stage)
            yield (
                step,
                stage,
                [rows[name] for name in (rows if stage == "forward" else in_order(rows, stage, [history]))],
            )


def reach(trained: PassRecords) -> str:
    """Which steps the history covers."""
    steps = trained.history.steps
    return "at every step" if steps == trained.job.training.steps else f"up to step {steps} and at the end"
