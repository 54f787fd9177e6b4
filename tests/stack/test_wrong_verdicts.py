"""Kinds of input that invite a wrong verdict, on real ranks."""

from pathlib import Path

import pytest

from tests.support import WORKLOAD, finding, results, run, write_case, write_workload_case

pytestmark = pytest.mark.stack
CHECKS = ["loss", "gradients", "weights", "finite"]
SOURCE = (
    WORKLOAD
    + """
from torch.optim.optimizer import register_optimizer_step_post_hook

def build_model():
    model = Model()
    model.register_buffer("mask", torch.full((3,), -torch.inf))
    model.register_buffer("average", torch.zeros(3))
    model.table = torch.nn.Parameter(torch.ones(int(os.environ.get("TABLE", 1))))
    model.first.register_forward_hook(lambda _, __, hidden: hidden * model.table.mean())
    steps = []

    def after_step(optimizer, *_):
        steps.append(None)
        if len(steps) == 3 and MODE == "buffer":
            model.average[1] = torch.nan
        if len(steps) == 3 and MODE == "state":
            optimizer.state[model.second.bias]["exp_avg"][0] = torch.inf
        if len(steps) == 3 and MODE == "element":
            model.table.data[1] = 50

    register_optimizer_step_post_hook(after_step)
    if MODE == "scaled":
        model.first.weight.register_hook(lambda gradient: gradient * 1.2)
    return model
"""
)


def case(modes, source=SOURCE, **keys):
    variants = {mode: {"env": {"MODE": mode}} for mode in ["healthy", *modes]}
    return write_workload_case(source, **{"variants": variants, "gpus_per_node": 1, "invariants": CHECKS} | keys)


def test_a_buffer_and_the_optimizers_state_must_be_finite_and_a_mask_need_not():
    _, verdict = run(case(["buffer", "state"], invariants=["finite"]), "--jobs", 2)

    rows = [finding(verdict, variant, "finite") for variant in ("healthy", "buffer", "state")]
    assert [(row["code"], row["step"], row["tensor"]) for row in rows] == [
        (None, None, None),
        ("nonfinite_buffer", 3, "average"),
        ("nonfinite_optimizer_state", 3, "second.bias"),
    ]


def test_one_wrong_element_of_a_tensor_that_is_too_large_to_record_is_found():
    _, verdict = run(case(["element"], env={"TABLE": 1_300_000}), "--jobs", 2)

    assert [finding(verdict, "element", "weights")[key] for key in ("result", "tensor")] == ["violated", "table"]
    assert finding(verdict, "element", "gradients")["coverage"]["steps"] == [1, 3]


def test_an_error_that_a_relu_hides_in_bfloat16_is_found_in_float32_unasked():
    source = SOURCE + "change = torch.relu"

    code, verdict = run(case(["scaled"], source, dtype="bfloat16", bug={"violates": ["gradients"]}), "--jobs", 2)

    assert (code, results(verdict, "scaled")["gradients"]) == (0, "inconclusive")
    assert finding(verdict, "scaled", "gradients", "float32")["result"] == "violated"
    assert (verdict["cause"]["tensor"], "float32" in verdict["cause"]["summary"]) == ("first.weight", True)
    assert "again in float32" in Path("out/report.md").read_text()


def test_a_bias_before_a_norm_with_dropout_clears_healthy_ddp():
    source = (
        WORKLOAD
        + "change = lambda h: torch.dropout(torch.nn.functional.batch_norm(h, None, None, training=True), 0.2, True)"
    )
    variants = {"one": {}, "ddp": {"flags": {"distributed_mode": "ddp"}}}
    keys = {"flags": {"max_iters": 6, "global_batch_size": 4}, "bug": {"violates": ["weights"], "shows_at": ["cpu"]}}

    _, verdict = run(write_workload_case(source, variants=variants, **keys), "--jobs", 2)

    weights = finding(verdict, "ddp", "weights")
    assert (verdict["status"], weights["limit_from"]) == ("not_reproduced", "calibration")
    assert (weights["coverage"]["tensors"], weights["coverage"]["of_tensors"]) == (3, 4)


@pytest.mark.parametrize(
    ("source", "bug", "status"),
    [
        ("import os\nos.listdri('.')", {"violates": ["completes"]}, "inconclusive"),
        ("import os\nraise ValueError('no ' + os.fsdecode(b'\\xff'))", {"error": "ValueError: no"}, "reproduced"),
    ],
    ids=["typo", "not UTF-8"],
)
def test_the_crash_of_a_script(source, bug, status):
    Path("script.py").write_text(source)
    keys = {"model": None, "flags": None, "gpus_per_node": 1, "variants": {"only": {}}, "invariants": []}
    assert run(write_case(script="script.py", bug=bug, **keys))[1]["status"] == status
