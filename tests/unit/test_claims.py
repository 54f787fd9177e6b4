"""Claims are met by the code of a violation, and still by any text that earlier releases printed for it.

`violation_summaries.json` has the summary that release e63dce1 gave each violation below. Stored cases may quote any
part of these under `says` or `error`, so that file never changes, except to gain the summary of a new violation.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from repro.case.invariants import Bug, Claim, Invariant
from repro.checks.completes import matches_signature
from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.registry.checks import CHECKS, COMPLETES
from repro.run.folder import judge_folder, read_run
from repro.verdict.judge import judge
from repro.verdict.status import claim_matches
from tests.support import FORMAT_1, ROOT, gpu_run, repro, write_case
from tests.synthetic import Training, judged, prepare, tensors, write_pass
from tests.unit.test_format_1 import stored_run
from tests.unit.test_resume_verdicts import interrupted
from tests.unit.test_script_verdicts import ran

RELEASED = json.loads(Path(__file__).with_name("violation_summaries.json").read_text())
GRADIENTS = tensors(3, 1)
WITHOUT_NORM = GRADIENTS | {"norm.weight": np.zeros(8)}
NAN = {"norm.weight": np.full(8, math.nan)}
TIED = dict.fromkeys(("wte.weight", "lm_head.weight"), np.arange(64.0).reshape(8, 8))


def trained(check, second=None, first=None, rerun=None, reload=None, reloaded=None, **keys):
    """Write the records of two made-up trainings, and return the run's spec and its folder of records."""
    plan = prepare(invariants=[check], **keys)
    for variant, training in (("first", first), ("second", second)):
        write_pass(Path("records", variant, "values"), training or Training(), "main", 2)
    if rerun:
        write_pass(Path("records/second/rerun"), rerun, "main", 2)
    if reload:
        write_json(Path("records/second/values/rank-0/main", records.RELOAD), reload)
    for folder in Path("records/second/values").glob("rank-*/main") if reloaded else []:
        for copy, original in (("reloaded", reloaded), ("end_buffers", "buffers")):
            for suffix in (".json", ".npz"):
                (folder / f"{copy}{suffix}").write_bytes((folder / f"{original}{suffix}").read_bytes())
    return plan.run_spec(), Path("records")


def calibrated(check, second=None, **changes):
    """Do the same with a calibrated reference, to which the changes apply."""
    return trained(check, second, Training(precise=Training(), **changes))


def refused(**problems):
    return trained("reload", reload=records.ReloadRecord("state_dict()", load_error="RuntimeError: no", **problems))


def failed(launch, outcome=None):
    """Write the records of a launch that failed in the backward of step 2."""
    plan = prepare(variants={"only": {}}, invariants=[])
    write_json(Path("records/only/values", records.LAUNCH), launch)
    for rank in range(2):
        folder = records.rank_folder(Path("records/only/values"), rank)
        append_json(folder / records.EVENTS, records.Event(1.0, 1, "main", "backward", 2))
        if outcome:
            write_json(folder / records.OUTCOME, outcome)
    return plan.run_spec(), Path("records")


def on_gpu(name, invariant=None, grows=None, **changes):
    """Unpack a stored GPU run, and ask another question of it. `grows` names a count that is made to rise steadily."""
    folder = gpu_run(name)
    for path in folder.glob("records/thunder/memory/rank-0/main/growth.jsonl") if grows else []:
        samples = enumerate(map(json.loads, path.read_text().splitlines()))
        path.write_text("".join(f"{json.dumps(sample | {grows: step * 2_000_000})}\n" for step, sample in samples))
    invariants = [Invariant.model_validate(invariant)] if invariant else []
    return replace(read_run(folder).question, invariants=invariants, bug=None, **changes), folder / "records"


def scaled(factor):
    return {name: factor * gradient for name, gradient in GRADIENTS.items()}


def exactly(training):
    """Return the training with a calibration that finds no rounding error."""
    return replace(training, precise=training)


def with_state(nonfinite):
    return Training(summary={"state_tensors": 4, "nonfinite_state": nonfinite})


def tied(gradients):
    return Training(start=TIED, update=TIED, gradients=gradients)


def clipped(norm):
    flags = {"distributed_mode": "fsdp", "max_iters": 3, "grad_clip": 1.0}
    return trained("gradients", Training(grad_norm=norm), exactly(Training(grad_norm=8.0)), flags=flags)


VIOLATIONS = {
    "completes crash": lambda: failed(records.LaunchRecord("exited", code=1), records.Outcome(8.0, "TypeError: no")),
    "completes hang": lambda: failed(records.LaunchRecord("stalled", "no progress for 60 s")),
    "completes device_oom": lambda: on_gpu("out-of-memory"),
    "completes device_oom on a smaller GPU": lambda: on_gpu("out-of-memory", gpu_memory=200 * 10**9),
    "completes would_not_fit": lambda: on_gpu("one-rank", gpu_memory=10**9),
    "local_shapes shape_mismatch": lambda: trained("local_shapes", Training(layout="rows")),
    "weight_shapes shape_mismatch": lambda: trained("weight_shapes", tied(TIED)),
    "loss loss_mismatch": lambda: trained("loss", Training(losses=[5.5, 9, 9])),
    "loss nonfinite_loss": lambda: trained("loss", Training(losses=[5.5, math.nan, 9])),
    "loss wrong_reference": lambda: calibrated("loss", losses=[5.5, 9, 9]),
    "gradients gradient_mismatch": lambda: calibrated("gradients", Training(gradients=tensors(8, 1))),
    "gradients gradient_mismatch uncalibrated": lambda: trained("gradients", Training(gradients=tensors(8, 1))),
    "gradients scaled_by_rank_count": lambda: calibrated("gradients", Training(gradients=scaled(2))),
    "gradients scaled_by_rank_count inverted": lambda: trained("gradients", Training(gradients=scaled(0.5))),
    "gradients scaled_by_other_factor": lambda: trained("gradients", Training(gradients=scaled(7))),
    "gradients nonfinite_gradient": lambda: calibrated("gradients", Training(gradients=GRADIENTS | NAN)),
    "gradients nonfinite_gradient uncalibrated": lambda: trained("gradients", Training(gradients=GRADIENTS | NAN)),
    "gradients missing_gradient": lambda: calibrated("gradients", Training(gradients=scaled(0))),
    "gradients unexpected_gradient": lambda: trained("gradients", first=exactly(Training(gradients=WITHOUT_NORM))),
    "gradients not_averaged": lambda: calibrated("gradients", Training("whole", gradients_by_rank={1: scaled(3)})),
    "gradients broken_tie": lambda: trained(
        "gradients", tied(TIED | {"wte.weight": np.ones((8, 8))}), exactly(tied(TIED))
    ),
    "gradients wrong_norm": lambda: clipped(5.7),
    "gradients wrong_reference": lambda: calibrated("gradients", gradients=tensors(8, 1)),
    "weights weight_mismatch": lambda: trained("weights", Training(update=tensors(8, 0.005))),
    "weights nonfinite_weight": lambda: trained("weights", Training(update=tensors(2, 0.005) | NAN)),
    "weights wrong_reference": lambda: calibrated("weights", update=tensors(8, 0.005)),
    "finite nonfinite_loss": lambda: trained("finite", Training(losses=[5.5, math.inf, 9])),
    "finite nonfinite_gradient": lambda: trained("finite", Training(gradients=GRADIENTS | NAN)),
    "finite nonfinite_weight": lambda: trained("finite", Training(end_by_rank={1: GRADIENTS | NAN})),
    "finite nonfinite_buffer": lambda: trained("finite", with_state(records.NonfiniteState(2, "norm.mean", None))),
    "finite nonfinite_optimizer_state": lambda: trained(
        "finite", with_state(records.NonfiniteState(2, "norm.weight", "exp_avg"))
    ),
    "reload export_failed": lambda: refused(export_error="KeyError: 'x'"),
    "reload shape_mismatch": lambda: refused(shapes={"head.weight": ((5, 8), (9, 8))}),
    "reload shape_mismatch with missing keys": lambda: refused(missing=["a", "b"], shapes={"c": ((5,), (9,))}),
    "reload missing_keys": lambda: refused(missing=["head.weight"], unexpected=["module.head.weight"]),
    "reload unexpected_keys": lambda: refused(unexpected=["extra"]),
    "reload load_failed": refused,
    "reload wrong_values": lambda: trained("reload", reload=records.ReloadRecord("state_dict()"), reloaded="start"),
    "replicas weight_mismatch": lambda: trained("replicas", Training("whole", end_by_rank={1: GRADIENTS})),
    "replicas gradient_mismatch": lambda: trained("replicas", Training("whole", gradients_by_rank={1: scaled(3)})),
    "repeatable different_values": lambda: trained("repeatable", rerun=Training(gradients=tensors(8, 1))),
    "repeatable different_values in an update": lambda: trained("repeatable", rerun=Training(update=tensors(8, 0.5))),
    "repeatable different_start": lambda: trained("repeatable", rerun=Training(start=tensors(9, 0.02))),
    "repeatable different_batches": lambda: trained("repeatable", rerun=Training(data="other")),
    "resume different_values": lambda: interrupted(Training(gradients=tensors(8, 1))),
    "resume lost_weight": lambda: interrupted(loses="start"),
    "resume lost_buffer": lambda: interrupted(loses="buffers"),
    "resume lost_optimizer_state": lambda: interrupted(loses="optimizer_state"),
    "resume lost_step_count": lambda: interrupted(step_counts={"norm.weight": 0.0}),
    "resume lost_random_state": lambda: interrupted(global_random=2),
    "resume save_failed": lambda: interrupted(fails=("saved", "checkpoint", None)),
    "resume load_failed": lambda: interrupted(fails=("resumed", "checkpoint", None)),
    "resume failed_after_loading": lambda: interrupted(fails=("resumed", "optimizer", 2)),
    "peak_memory over_max": lambda: on_gpu("one-rank", {"check": "peak_memory", "max": "1 GB"}),
    "peak_memory over_max_ratio": lambda: on_gpu("no-fusion", {"check": "peak_memory", "max_ratio": 1.1}),
    "memory_growth device_memory": lambda: on_gpu("one-rank", "memory_growth", grows="device_bytes"),
    "memory_growth host_memory": lambda: on_gpu("one-rank", "memory_growth", grows="host_bytes"),
    "memory_growth python_objects": lambda: on_gpu("one-rank", "memory_growth", grows="objects"),
    "output printed": lambda: (ran({"prints": "sum 4"}, "sum 4").run_spec(), Path("records")),
    "step_time over_max_ratio": lambda: on_gpu("one-rank", {"check": "step_time", "max_ratio": 0.5}),
}
"""Each key begins with the check that is violated and the code that the violation must have."""


@pytest.mark.parametrize("name", VIOLATIONS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_violation_meets_its_own_code_and_its_released_wording_and_no_other(name):
    check, code, *_ = name.split()
    verdict = judge(*VIOLATIONS[name]())
    violation = next(finding for finding in verdict.findings if (finding.check, finding.result) == (check, "violated"))

    assert [other for other in CHECKS[check].codes if claim_matches(Claim(check=check, code=other), violation)] == [
        code
    ]
    assert claim_matches(Claim(check=check, says=RELEASED[name]), violation)
    assert claim_matches(Claim(check=check, says=violation.summary.upper()), violation)
    assert not claim_matches(Claim(check=check, says=f"{RELEASED[name]} and more"), violation)
    assert all(finding.code is None for finding in verdict.findings if finding.result != "violated")
    if CHECKS[check] is COMPLETES:
        # An error that says "out of memory" matches by its kind, so that part is left out here.
        quoted = RELEASED[name].partition("; ")[0].rpartition("out of memory")[2]
        assert matches_signature(verdict.failures[violation.label], Bug(error=quoted))


def test_every_code_is_tested_and_documented():
    codes = {(check.name, code) for check in CHECKS.values() for code in check.codes}
    table = (ROOT / "docs" / "checks.md").read_text().split("## Codes\n")[1].split("\n## ")[0]
    rows = [
        [cell.strip(" `").split("`, `") for cell in row.split("|")[1:3]] for row in table.splitlines() if "| `" in row
    ]

    assert {tuple(name.split()[:2]) for name in VIOLATIONS} == codes
    assert {(check, code) for checks, row_codes in rows for check in checks for code in row_codes} == codes


@pytest.mark.parametrize(
    ("narrowing", "status"),
    [
        ({"code": "nonfinite_gradient", "tensor": "norm.weight"}, "reproduced"),
        ({"code": "nonfinite_loss"}, "failed_differently"),
        ({"tensor": "norm"}, "failed_differently"),
        ({"code": "nonfinite_gradient", "says": "at step 2"}, "failed_differently"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_violation_with_another_code_or_tensor_is_a_different_failure(narrowing, status):
    bug = {"violates": [{"check": "finite", **narrowing}]}
    verdict = judged(Training(gradients=GRADIENTS | NAN), invariants=["finite"], bug=bug)

    assert verdict["status"] == status
    assert status == "reproduced" or all(f"'{text}'" in verdict["reason"] for text in narrowing.values())


def test_a_code_that_the_check_lacks_is_refused_with_its_line_and_a_suggestion():
    case = write_case(invariants=["reload"], bug={"violates": [{"check": "reload", "code": "missing_key"}]})
    line = len(case.read_text().splitlines())

    error = " ".join(repro("validate", case).stderr.split())

    assert f"case.yaml:{line}: reload has no code 'missing_key'; did you mean 'missing_keys'?" in error


@pytest.mark.parametrize("archive", sorted(FORMAT_1.glob("runs/*.tar.xz")), ids=lambda path: path.name)
def test_the_claims_of_a_shipped_case_are_met_by_its_stored_run(archive):
    name = archive.name.removesuffix(".tar.xz")
    findings = judge_folder(Path(stored_run(name))).verdict.findings
    case = yaml.safe_load((ROOT / "cases" / f"{name.removeprefix('small-')}.yaml").read_text())

    for claim in Bug.model_validate(case["bug"]).claims:
        assert claim.says is None
        assert any(claim_matches(claim, finding) for finding in findings)
