"""The judge on made-up records of a script."""

from pathlib import Path

import pytest

from repro.checks.output import is_printed
from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.utils.errors import BadInput
from tests.synthetic import prepare, verdict_of

FOLDER = Path("records/only/values")
ASSERTION = "Traceback (most recent call last):\n    assert torch.equal(a, b)\n           ^^^^^\nAssertionError\n"


def ran(bug, output="", error=None, traceback="", comparison=None, signal=None):
    """Write the records of two ranks, of which rank 0 prints and may fail, and return the plan."""
    Path("script.py").write_text("import torch\ntorch.ones(1).cuda()\n")
    plan = prepare(model=None, flags=None, script="script.py", variants={"only": {}}, invariants=[], bug=bug)
    for rank in (0, 1):
        append_json(FOLDER / f"rank-{rank}" / records.EVENTS, records.Event(0, 1, "main", "script", None))
        if not (error or signal):
            write_json(FOLDER / f"rank-{rank}/main" / records.SUMMARY, records.PassSummary([], 0, []))
    (FOLDER / "rank-0" / records.OUTPUT).write_text(output)
    if error:
        write_json(FOLDER / "rank-0" / records.OUTCOME, records.Outcome(1, error, traceback))
    if signal:
        write_json(FOLDER / "rank-0" / records.EXIT, records.Exit(1, -signal))
    if comparison:
        write_json(FOLDER / "rank-0" / records.COMPARISON, comparison)
    return plan


@pytest.mark.parametrize(
    ("quoted", "printed", "matches"),
    [
        ("loss 0.12", "step 1: loss   0.1249 ", True),
        ("loss 0.12", "loss 0.126", False),
        ("loss 1.5e-03", "loss 0.00154", True),
        ("sum: tensor(228.)", "sum: tensor(228.0000)", True),
        ("sum: tensor(0.)", "sum: tensor(0.4)", False),
        ("loss 3.0", "loss 3.04", False),
        ("rank 1", "rank 12", False),
        ("value 2", "value -2", False),
        ("value 2", "value 2.5", False),
        ("equal: True", "unequal: True", False),
        ("equal to the reference", "the output is NOT equal to the reference", False),
        ("NaN found", "no NaN found", False),
        ("NaN found", "[rank0] piano NaN found", True),
        ("[1.25, 2.50]", "[ 1.25,\n  2.5]", True),
        ("loss nan", "loss 1.0", False),
    ],
)
def test_a_number_matches_to_the_digits_that_the_report_gives(quoted, printed, matches):
    assert is_printed(quoted, printed) == matches


@pytest.mark.parametrize(
    ("keys", "ending", "status"),
    [
        ({}, {"output": "sum 4\nmean 4"}, "reproduced"),
        ({}, {"output": "sum 4\nmean 2"}, "inconclusive"),
        ({"shows_at": ["cpu"]}, {"output": "sum 4\nmean 2"}, "inconclusive"),
        ({"shows_at": ["virtual-gpu"]}, {"output": "sum 4\nmean 2"}, "not_reproduced"),
        ({"shows_at": ["virtual-gpu"]}, {"output": "sum 4", "error": "ValueError: other"}, "failed_differently"),
    ],
)
def test_all_quoted_lines_must_be_printed_and_a_pass_counts_only_where_the_bug_was_seen(keys, ending, status):
    assert verdict_of(ran({"prints": "sum 4\nmean 4", **keys}, **ending))["status"] == status


@pytest.mark.parametrize(
    ("quoted", "printed", "status"),
    [
        ("sum: tensor(228.)", "sum: tensor(114.)", "not_reproduced"),
        ("sum: tensor(nan)", "sum: tensor(1.5)", "not_reproduced"),
        ("tensor([1., 2.], device='cuda:0')", "tensor([[1.],\n  [3.]], device='cuda:0')", "not_reproduced"),
        ("tensor(1., dtype=torch.float16)", "tensor(1., dtype=torch.bfloat16)", "not_reproduced"),
        ("grad: None", "grad: tensor([1., 2.])", "not_reproduced"),
        ("weights differ by tensor(0.5)", "loss tensor(2.5)", "not_reproduced"),
        ("sum: tensor(228.)", "sum: tensor(228., device='cuda:0')", "inconclusive"),
        ("norm 1.5", "norm np.float64(1.5)", "inconclusive"),
        ("(_Partial(sum),)", "(Partial(sum),)", "inconclusive"),
        ("tensor(9.) on DeviceMesh([0, 1])", "tensor(9.) on DeviceMesh((2,), 'cuda', stride=(1,))", "inconclusive"),
        ("step 1\nsum: tensor(228.)", "step 2\nsum: DTensor(local_tensor=228.0)", "inconclusive"),
    ],
)
def test_an_object_that_is_printed_in_another_form_is_not_taken_for_a_fix(quoted, printed, status):
    assert verdict_of(ran({"prints": quoted, "shows_at": ["virtual-gpu"]}, printed))["status"] == status


@pytest.mark.parametrize(
    ("bug", "comparison", "status", "is_rounding"),
    [
        ({}, (1e-7, (1, 1), 2e-7, "float32"), "reproduced", True),
        ({}, (1e-3, (1, 1), 1e-3, "float32"), "reproduced", False),
        ({}, (1e-3, (1, 1), 1e-3, "bfloat16"), "reproduced", True),
        ({}, (float("nan"), (1, 1), float("nan"), "bfloat16"), "reproduced", False),
        ({}, None, "reproduced", False),
        ({"mismatch_size": 0.5}, (1e-7, (1, 1), 2e-7, "float32"), "inconclusive", False),
        ({"mismatch_size": 0.5}, None, "inconclusive", False),
    ],
)
def test_rounding_is_named_and_never_stands_for_a_far_larger_difference(bug, comparison, status, is_rounding):
    comparison = comparison and records.FailedComparison(*comparison)
    verdict = verdict_of(ran({"mismatch": True, **bug}, "", "AssertionError: ", ASSERTION, comparison))
    assert (verdict["status"], verdict["assessment"] is not None) == (status, is_rounding)


@pytest.mark.parametrize(
    ("bug", "ending", "status"),
    [
        ({"mismatch": True}, {"error": "AssertionError: ", "traceback": "    assert size == 4\nAssertionError"}, "failed_differently"),
        ({"hangs": True}, {"error": "KeyError: 1"}, "failed_differently"),
        ({"hangs": True}, {"error": "RuntimeError: Timed out waiting 5000ms for recv"}, "inconclusive"),
        ({"error": "SIGSEGV"}, {"signal": 11}, "inconclusive"),
        ({"error": "assert"}, {"error": "IndexError: 9", "traceback": 'File "/a/repro/worker/virtual_gpu/b.py"'}, "inconclusive"),
        ({"error": "ConnectionError"}, {"error": "ConnectionError: Temporary failure in name resolution"}, "inconclusive"),
        ({"unknown": True}, {"error": "KeyError: 1"}, "inconclusive"),
        ({"unknown": True}, {}, "inconclusive"),
    ],
)  # fmt: skip
def test_another_failure_or_one_of_a_stand_in_is_not_the_reported_one(bug, ending, status):
    assert verdict_of(ran(bug, **ending))["status"] == status


@pytest.mark.parametrize(
    ("waits", "status"),
    [
        ([("all_reduce", True), ("barrier", True)], "reproduced"),
        ([("all_reduce", False), ("barrier", False)], "reproduced"),
        ([("all_reduce", True), ("barrier", False)], "inconclusive"),
        ([("send", True), ("send", True)], "inconclusive"),
    ],
)
def test_a_deadlock_counts_only_if_nccl_would_wait_there_too(waits, status):
    plan = ran({"hangs": True}, signal=9)
    collectives = [records.Collective(name, "0", (0, 1), "", "script.py:1", is_on_gpu) for name, is_on_gpu in waits]
    waiting = [
        records.WaitingRank(rank, collective, "wait", "script.py:1", "") for rank, collective in enumerate(collectives)
    ]
    write_json(FOLDER / "rank-0" / records.DEADLOCK, waiting)
    assert verdict_of(plan)["status"] == status


@pytest.mark.parametrize(
    ("sizes", "status"),
    [(["2 float32", "2 int32"], "reproduced"), (["2 float32"], "reproduced"), (["2 int32", "2 int32"], "inconclusive")],
)
def test_collectives_that_differ_or_are_missing_meet_a_hang_even_if_the_script_ends(sizes, status):
    plan = ran({"hangs": True})
    for rank, size in enumerate(sizes):
        collective = records.Collective("broadcast", "0", (0, 1), size, "script.py:2", True)
        append_json(FOLDER / f"rank-{rank}" / records.COLLECTIVES.format(rank), collective)
    assert verdict_of(plan)["status"] == status


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"bug": {"prints": "a"}}, "'prints' applies only to a script"),
        ({"bug": {"prints": " "}}, "prints"),
        ({"invariants": ["output"]}, "could never fail"),
    ],
)
def test_a_claim_on_output_that_could_mean_nothing_is_refused(keys, words):
    with pytest.raises(BadInput, match=words):
        prepare(**keys)


@pytest.mark.parametrize(
    ("line", "status"), [("optimizer.step()", "reproduced"), ("model.load()", "failed_differently")]
)
def test_an_error_with_raised_at_counts_only_from_that_line(line, status):
    traceback = f'Traceback (most recent call last):\n  File "/lib/a.py", line 3, in run\n    {line}\nValueError: no'
    plan = ran({"error": "ValueError", "raised_at": "optimizer.step()"}, error="ValueError: no", traceback=traceback)
    assert verdict_of(plan)["status"] == status


@pytest.mark.parametrize(
    ("lines", "printed", "is_met"),
    [
        (["all good", "all good"], "all good\nall good", True),
        (["all good", "all good"], "all good\nbad", False),
        (["tensor([...], device='cuda:0')"], "tensor([[1.5, -2e-03],\n  [3.]], device='cuda:0')", True),
        (["tensor([...], device='cuda:0')"], "tensor([1.5], device='cuda:0', grad_fn=<Add>)", False),
    ],
)
def test_repeats_count_and_a_list_of_numbers_may_be_left_open(lines, printed, is_met):
    assert (verdict_of(ran({"prints": lines}, printed))["status"] == "reproduced") == is_met
