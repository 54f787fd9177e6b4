import json
import math
from pathlib import Path

import numpy as np
import pytest

from tests.support import NEWEST, finding, not_held, results
from tests.synthetic import GPUS, SHAPES, Training, judged, prepare, tensors, verdict_of, write_pass

ALL = ["local_shapes", "weight_shapes", "weights", "loss", "gradients"]


def times(factor, values):
    return {name: factor * tensor for name, tensor in values.items()}


def test_equal_runs_hold():
    verdict = judged(Training(), invariants=ALL)
    assert (not_held(verdict), verdict["status"], verdict["cause"]) == ([], "not_reproduced", None)


@pytest.mark.parametrize("layout", ["rows", "dtensor", "whole"])
def test_another_layout_changes_only_the_local_shapes(layout):
    verdict = judged(Training(layout=layout), invariants=ALL)
    assert [row["check"] for row in not_held(verdict)] == ["local_shapes"]
    assert verdict["cause"]["kind"] == "layout"


@pytest.mark.parametrize(
    ("change", "violated", "cause"),
    [
        ({"start": tensors(9, 0.02)}, ["weights"], "initial_weights"),
        ({"buffers": {"cos": np.zeros(4)}, "losses": [5.6, 5.4, 5.3]}, ["loss"], "initial_weights"),
        ({"data": "other", "losses": [5.6, 5.4, 5.3]}, ["loss"], "data"),
        ({"losses": [5.6, 5.4, 5.3]}, ["loss"], "forward"),
        ({"gradients": times(2, tensors(3, 1))}, ["gradients"], "gradients"),
        ({"gradients": {"head.weight": tensors(3, 1)["head.weight"]}}, ["gradients"], "gradients"),
        ({"update": times(1.3, tensors(2, 0.005))}, ["weights"], "update"),
        ({"update": times(0, tensors(2, 0.005))}, ["weights"], "update"),
        ({"update": times(math.nan, tensors(2, 0.005))}, ["weights"], "update"),
        ({"losses": [5.5, 5.4, 5.36]}, ["loss"], "forward"),
        ({"losses": [5.5, math.nan, math.inf]}, ["loss"], "forward"),
    ],
)
def test_each_difference_trips_its_check_and_is_named(change, violated, cause):
    verdict = judged(Training(**change), Training(precise=Training()), invariants=ALL)
    assert [(row["check"], row["result"]) for row in not_held(verdict)] == [(check, "violated") for check in violated]
    assert verdict["cause"]["kind"] == cause


def test_a_tensor_of_another_shape_violates_weight_shapes_and_leaves_values_undecided():
    turned = {
        key: {name: tensor.T for name, tensor in tensors(1, 1).items()} for key in ("start", "update", "gradients")
    }
    verdict = judged(Training(**turned))
    assert finding(verdict, "second", "weight_shapes")["summary"] == "head.weight is (8, 9), and (9, 8) in first"
    assert results(verdict, "second")["weights"] == "inconclusive"
    assert verdict["cause"]["kind"] == "layout"


def test_one_replica_that_drifts_is_enough():
    healthy = Training()
    verdict = judged(Training(layout="whole", end_by_rank={1: healthy.start}))
    assert results(verdict, "second")["weights"] == "violated"


def test_an_element_whose_gradient_is_noise_counts_for_little():
    gradients, update = tensors(3, 1), tensors(2, 0.005)
    gradients["norm.weight"][:3] = 1e-9
    update["norm.weight"][:3] *= -1
    assert not_held(judged(Training(gradients=gradients, update=update), Training(gradients=gradients))) == []


def test_weights_that_never_moved_prove_nothing():
    frozen = Training(update=times(0, tensors(2, 1)))
    assert results(judged(frozen, frozen), "second")["weights"] == "inconclusive"


def test_a_broken_reference_leaves_the_variant_undecided():
    broken = Training(update=times(math.nan, tensors(2, 1)), losses=[5.5, math.nan, math.nan])
    verdict = judged(Training(), broken, invariants=["weights", "loss"])
    assert [row["result"] for row in not_held(verdict)] == ["inconclusive"] * 2


@pytest.mark.parametrize(
    ("limits", "result"), [({"atol": 0.03}, "held"), ({"atol": 0.01}, "violated"), ({"rtol": "1e-2"}, "held")]
)
def test_stated_tolerances_decide(limits, result):
    verdict = judged(Training(losses=[5.5, 5.42, 5.3]), invariants=[{"check": "loss", **limits}])
    assert results(verdict, "second")["loss"] == result


def test_zero_tolerance_means_equal():
    verdict = judged(Training(update=times(1.001, tensors(2, 0.005))), invariants=[{"check": "weights", "rtol": 0}])
    assert results(verdict, "second")["weights"] == "violated"


@pytest.mark.parametrize("keys", [{"model": "Mixtral-8x7B-v0.1"}, {"machine": GPUS}])
@pytest.mark.parametrize(("invariant", "result"), [({}, "inconclusive"), ({"rtol": 0.1}, "violated")])
def test_a_default_limit_gives_no_violation_where_it_was_never_measured(keys, invariant, result):
    drifted = Training(update=times(1.3, tensors(2, 0.005)))
    verdict = judged(drifted, invariants=[{"check": "weights", **invariant}], **keys)
    assert results(verdict, "second")["weights"] == result


def test_wrong_gradients_are_mentioned_though_no_invariant_asks():
    verdict = judged(Training(gradients=times(8, tensors(3, 1))), invariants=["weights"])
    assert verdict["status"] == "not_reproduced"
    assert "every gradient is 8.0 times" in verdict["notes"][-1]


def test_the_control_explains_and_never_sets_the_status():
    keys = {"start": "own", "invariants": ["weights"], "bug": {"violates": ["weights"]}}
    verdict = judged(Training(start=tensors(9, 0.02)), control=Training(update=tensors(7, 0.005)), **keys)
    assert (verdict["status"], verdict["cause"]["kind"]) == ("reproduced", "initial_weights")
    assert results(verdict, "second", "control") == {"weights": "violated"}
    assert "That is not all" in verdict["cause"]["summary"]


def test_there_is_no_control_to_report_where_the_starts_are_equal():
    assert results(judged(Training(), control=Training(), start="own"), "second", "control") == {}


def test_weights_that_differ_unasked_make_a_pass_of_the_loss_inconclusive():
    bug = {"violates": ["loss"], "shows_at": ["cpu"]}
    verdict = judged(Training(update=times(0, tensors(2, 1))), invariants=["loss"], bug=bug)
    assert (not_held(verdict), verdict["status"]) == ([], "inconclusive")


def test_on_gpus_a_pass_without_a_requested_executor_is_inconclusive():
    verdict = judged(Training(missing=["nvfuser"]), machine=GPUS, bug={"violates": ["loss"]})
    assert (verdict["status"], verdict["reason"]) == (
        "inconclusive",
        "every invariant held, but second ran without nvfuser",
    )


def test_a_compiler_that_compiled_nothing_does_not_pass():
    verdict = judged(Training(), stack=NEWEST, variants={"first": {}, "second": {"flags": {"compile": "inductor"}}})
    assert verdict["status"] == "inconclusive"


@pytest.mark.parametrize(
    ("options", "shows_at", "status"),
    [({}, ["cpu"], "not_reproduced"), ({}, [], "inconclusive"), ({"ranks_per_node": 1}, ["cpu"], "inconclusive")],
)
def test_a_pass_counts_only_where_the_bug_could_have_shown(options, shows_at, status):
    verdict = judged(Training(), options=options, bug={"violates": ["loss"], "shows_at": shows_at})
    assert (verdict["status"], verdict["as_expected"]) == (status, False)


def test_fixed_expects_a_pass():
    bug = {"violates": ["loss"], "shows_at": ["cpu"], "fixed_in": ["lightning-thunder==0.2.6"]}
    verdict = judged(Training(), options={"fixed": True}, bug=bug)
    assert (verdict["status"], verdict["as_expected"]) == ("not_reproduced", True)


@pytest.mark.parametrize("name", ["end.npz", "end.json", "start.npz", "steps.jsonl", "summary.json", "../../job.json"])
@pytest.mark.parametrize("damage", ["delete", "truncate"])
def test_a_damaged_record_never_gives_a_pass_or_a_violation(name, damage):
    plan = prepare()
    for variant in ("first", "second"):
        write_pass(Path("records", variant, "values"), Training(), "main", 2)
    path = Path("records/second/values/rank-1/main", name)
    path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[:40])

    assert verdict_of(plan)["status"] == "inconclusive"


def test_shards_that_overlap_are_no_tensor():
    plan = prepare()
    for variant in ("first", "second"):
        write_pass(Path("records", variant, "values"), Training(), "main", 2)
    path = Path("records/second/values/rank-1/main/end.json")
    path.write_text(json.dumps([piece | {"offset": 0} for piece in json.loads(path.read_text())]))

    shapes = finding(verdict_of(plan), "second", "weight_shapes")
    assert (shapes["result"], shapes["value"]) == ("violated", len(SHAPES))
    assert "overlap" in shapes["summary"]
