"""The checks that judge a variant on its own, and the claims about them."""

import math
from pathlib import Path

import pytest

from repro.protocol import records
from repro.protocol.io import write_json
from tests.support import finding, not_held, results
from tests.synthetic import GPUS, Training, judged, prepare, tensors, verdict_of, write_pass

NAN = tensors(3, 1) | {"norm.weight": tensors(3, math.inf)["norm.weight"]}


@pytest.mark.parametrize(
    ("change", "kind", "step", "tensor"),
    [
        ({"start": NAN}, "initial_weights", 0, "norm.weight"),
        ({"losses": [5.5, math.inf, math.nan]}, "forward", 2, None),
        ({"later_gradients": {2: NAN}, "losses": [5.5, 5.4, math.nan]}, "gradients", 2, "norm.weight"),
        ({"end_by_rank": {1: NAN}}, "update", 3, "norm.weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_finite_names_what_broke_first(change, kind, step, tensor):
    verdict = judged(Training(**change), invariants=["finite"])

    assert [(row["variant"], row["result"]) for row in not_held(verdict)] == [("second", "violated")]
    assert [verdict["cause"][key] for key in ("kind", "step", "tensor")] == [kind, step, tensor]


def test_replicas_that_differ_by_less_than_any_tolerance_are_reported_unasked():
    healthy = Training()
    end = {name: (start + healthy.update[name]) * (1 + 1e-6) for name, start in healthy.start.items()}

    verdict = judged(Training(layout="whole", end_by_rank={1: end}))

    assert [(row["check"], row["step"]) for row in not_held(verdict)] == [("replicas", 3)]
    assert "rank 1 holds a different" in verdict["cause"]["summary"]


def test_replicas_that_agree_show_only_when_listed():
    verdict = judged(Training(layout="whole"), invariants=["replicas", "loss"])
    assert (results(verdict, "second")["replicas"], verdict["status"]) == ("held", "not_reproduced")


@pytest.mark.parametrize(
    ("again", "result", "kind"),
    [
        (Training(), "held", None),
        (Training(losses=[5.5, 5.4, 5.300001]), "held", None),
        (Training(later_gradients={2: tensors(8, 1)}), "violated", "gradients"),
        (Training(start=tensors(9, 0.02)), "violated", "initial_weights"),
        (Training(data="other"), "violated", "data"),
        (None, "inconclusive", None),
    ],
)
def test_a_variant_is_compared_with_its_rerun(again, result, kind):
    plan = prepare(variants={"only": {}}, invariants=["repeatable"])
    write_pass(Path("records/only/values"), Training(), "main", 2)
    if again:
        write_pass(Path("records/only/rerun"), again, "main", 2)

    verdict = verdict_of(plan)

    assert (results(verdict, "only")["repeatable"], (verdict["cause"] or {}).get("kind")) == (result, kind)


def test_replicas_that_disagree_alike_in_a_rerun_are_no_matter_of_chance():
    plan = prepare(variants={"only": {}}, invariants=["repeatable"])
    for launch in ("values", "rerun"):
        write_pass(Path("records/only", launch), Training(layout="whole", end_by_rank={1: tensors(9, 1)}), "main", 2)

    assert results(verdict_of(plan), "only")["repeatable"] == "held"


def reloaded(record, **bug):
    plan = prepare(variants={"only": {}}, invariants=["reload"], bug=bug or None)
    write_pass(Path("records/only/values"), Training(), "main", 2)
    if record:
        write_json(Path("records/only/values/rank-0/main", records.RELOAD), record)
    return verdict_of(plan)


SHARDS = records.ReloadRecord("state_dict()", load_error="RuntimeError", shapes={"head.weight": ((5, 8), (9, 8))})
DROPPED = records.ReloadRecord("state_dict()", load_error="RuntimeError", missing=["head.weight"])


@pytest.mark.parametrize(
    ("record", "result"),
    [
        (records.ReloadRecord("state_dict()", export_error="KeyError: 'x'"), "violated"),
        (records.ReloadRecord("state_dict()", export_error="OutOfMemoryError: CUDA out of memory"), "inconclusive"),
        (records.ReloadRecord("state_dict()", export_error="gloo cannot", unsupported=True), "inconclusive"),
        (records.ReloadRecord("state_dict()"), "inconclusive"),
        (None, "inconclusive"),
    ],
)
def test_an_export_that_fails_counts_unless_the_machine_is_to_blame(record, result):
    assert finding(reloaded(record), "only", "reload")["result"] == result


@pytest.mark.parametrize(
    "bug",
    [{"violates": [{"check": "reload", "says": "size mismatch"}]}, {"violates": ["reload"], "error": "size mismatch"}],
)
@pytest.mark.parametrize(("record", "status"), [(SHARDS, "reproduced"), (DROPPED, "failed_differently")])
def test_another_violation_of_the_claimed_check_is_a_different_failure(bug, record, status):
    assert reloaded(record, **bug)["status"] == status


def test_a_signature_may_quote_the_refusal_as_torch_words_it():
    refused = records.ReloadRecord("state_dict()", load_error="Missing key(s) in state_dict: 'x'", missing=["x"])
    assert reloaded(refused, violates=["reload"], error="Missing key(s) in state_dict")["status"] == "reproduced"


def test_a_bug_of_one_scale_gets_that_scale_and_passes_at_no_other():
    keys = {"machine": GPUS, "bug": {"violates": ["loss"], "only_at": ["cpu"]}}

    assert (prepare(**keys).scale, prepare(**keys).run_spec().doubts) == ("cpu", [])
    assert judged(Training(), options={"scale": "full"}, **keys)["status"] == "inconclusive"
