"""The check `resume`, on made-up records."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.utils.errors import BadInput
from repro.verdict.judge import judge
from tests.synthetic import Training, cut, prepare, write_pass

WHOLE = Training()
AT_CHECKPOINT = {name: start + WHOLE.update[name] / 3 for name, start in WHOLE.start.items()}
STATE = records.CheckpointState({"norm.weight": 1.0}, 1, {"noise": 1}, ["cos"])


def write_snapshot(folder, name, tensors, rank):
    pieces = [cut(key, tensor, "whole" if "buffers" in name else "flat", rank, 2) for key, tensor in tensors.items()]
    write_json(folder / f"{name}.json", [piece for piece, _ in pieces])
    np.savez(folder / f"{name}.npz", values=np.concatenate([part for _, part in pieces]))


def interrupted(later=WHOLE, loses=None, fails=None, **state_after):
    """Write three steps, and the same with a checkpoint after the first. Return the run's spec and its records."""
    plan = prepare(variants={"only": {}}, invariants=["resume"])
    (planned,), folder = plan.variants, Path("records/only")
    write_pass(folder / "values", replace(WHOLE, precise=WHOLE), "main", 2)
    first_step = replace(
        WHOLE, losses=WHOLE.losses[:1], update={key: change / 3 for key, change in WHOLE.update.items()}
    )
    launches = planned.launches[0].interrupted(planned.variant, plan.loaded.case.resumption)
    for launch, training in zip(launches, (first_step, later), strict=True):
        here, is_failing = folder / launch.name, bool(fails) and fails[0] == launch.name
        write_json(here / records.JOB, launch.job)
        write_json(here / records.LAUNCH, records.LaunchRecord("exited", code=int(is_failing)))
        if is_failing:
            append_json(here / "rank-0" / records.EVENTS, records.Event(1.0, 1, "main", *fails[1:]))
            write_json(here / "rank-0" / records.OUTCOME, records.Outcome(2.0, "ValueError: no"))
            break
        write_pass(here, training, "main", 2)
        for rank in range(2):
            of_rank, loads = here / f"rank-{rank}" / "main", launch.name == "resumed"
            snapshots = {"optimizer_state": {"exp_avg:norm.weight": np.ones(8)}, "end_buffers": WHOLE.buffers}
            snapshots |= {"start": AT_CHECKPOINT, "buffers": WHOLE.buffers} if loads else {"end": AT_CHECKPOINT}
            for name, tensors in snapshots.items():
                factor = 2 if loads and name == loses else 1
                write_snapshot(of_rank, name, {key: factor * tensor for key, tensor in tensors.items()}, rank)
            write_json(of_rank / records.CHECKPOINT_STATE, replace(STATE, **state_after) if loads else STATE)
            steps = (of_rank / records.STEPS).read_text().splitlines(keepends=True)
            (of_rank / records.STEPS).write_text("".join(steps[1:] if loads else steps))
    return plan.run_spec(), Path("records")


def result(*arguments, **keys):
    return judge(*interrupted(*arguments, **keys)).findings[-1]


def test_a_faithful_checkpoint_holds():
    finding = result()
    assert (finding.check, finding.result) == ("resume", "held")


def test_state_outside_the_checkpoint_is_harmless_if_the_training_goes_on_alike():
    assert result(module_random={"noise": 2}).result == "held"


def test_state_outside_the_checkpoint_is_the_cause_if_the_training_diverges():
    finding = result(Training(losses=[5.5, 9, 9]), module_random={"noise": 2})
    assert (finding.code, finding.tensor) == ("lost_random_state", "noise")


def test_a_crash_before_the_checkpoint_is_not_its_fault():
    assert result(fails=("saved", "backward", 1)).result == "inconclusive"


def test_the_global_batch_suits_both_numbers_of_ranks():
    (planned,) = prepare(variants={"only": {}}, invariants=[{"check": "resume", "ranks": 3}]).variants
    before, after = planned.variant.resolved_flags, planned.variant.resumed_flags
    assert [(flags.ranks, flags.training.accumulation) for flags in (before, after)] == [(2, 3), (3, 2)]


@pytest.mark.parametrize(
    ("options", "flags", "words"),
    [
        ({"at_step": 3}, {}, "to resume after step 3, max_iters must be above that"),
        ({"ranks": 3}, {"global_batch_size": 4}, "on the ranks that resume, global_batch_size 4 is not a multiple"),
    ],
)
def test_a_resumption_that_cannot_work_is_refused(options, flags, words):
    with pytest.raises(BadInput, match=words):
        prepare(invariants=[{"check": "resume", **options}], flags={"distributed_mode": "ddp", "max_iters": 3} | flags)
