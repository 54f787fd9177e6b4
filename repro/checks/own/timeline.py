"""All that a pass recorded of its weights and gradients, in the order in which it happened."""

from collections.abc import Iterator

from repro.checks.evidence import Trained
from repro.checks.finding import Undecided
from repro.checks.history import Row, in_order
from repro.contract.records import Stage


def stages(trained: Trained) -> Iterator[tuple[int, Stage, list[Row]]]:
    history = trained.history
    if not history.steps:
        raise Undecided(f"the records of {trained.name} have no history")
    order: tuple[Stage, ...] = ("forward", "gradients", "update")
    for step in range(history.steps + 1):
        for stage in order if step else order[2:]:
            rows = history.at(step, stage)
            yield (
                step,
                stage,
                [rows[name] for name in (rows if stage == "forward" else in_order(rows, stage, [history]))],
            )


def reach(trained: Trained) -> str:
    """Which steps the history covers."""
    steps = trained.history.steps
    return "at every step" if steps == trained.job.training.steps else f"up to step {steps} and at the end"
