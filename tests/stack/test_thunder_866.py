import json
from pathlib import Path

import pytest
import yaml

from tests.support import CASE_866, finding, repro, results, run, write_case

pytestmark = pytest.mark.stack


def test_the_report_reproduces_on_eight_ranks_with_its_cause():
    code, verdict = run("thunder-866")

    assert (code, verdict["status"], verdict["as_expected"]) == (0, "reproduced", True)
    assert (verdict["scale"], verdict["stack_match"]) == ("cpu", "approximate")
    assert results(verdict, "thunder") == {
        "completes": "held",
        "local_shapes": "violated",
        "weight_shapes": "held",
        "weights": "violated",
        "loss": "violated",
    }
    assert results(verdict, "thunder", "control") == {"weights": "held", "loss": "held"}
    assert verdict["cause"]["kind"] == "initial_weights"
    assert any("without nvfuser" in note for note in verdict["notes"])

    assert len(list(Path("out/records/thunder/values").glob("rank-*"))) == 8
    packages = json.loads(Path("out/records/thunder/values/rank-0/environment.json").read_text())["packages"]
    assert (packages["torch"], packages["lightning-thunder"]) == ("2.4.0", "0.2.0.dev20240721")
    assert "pydantic" not in packages, "the host's packages leaked into the stack"

    assert json.loads(repro("judge", "out", "--json").stdout) == verdict
    assert json.loads(Path("out/verdict.json").read_text()) == verdict
    screen = repro("judge", "out").stdout.splitlines()
    assert len(screen) <= 35
    assert max(map(len, screen)) <= 110


def test_a_shared_start_agrees_until_a_learning_rate_changes():
    case = yaml.safe_load(CASE_866) | {"start": "shared"}
    case["variants"]["faster"] = {"flags": {"compile": "thunder", "learning_rate": "1e-3"}}

    code, verdict = run(write_case(**case), "--ranks-per-node", 2)

    assert [results(verdict, "thunder")[check] for check in ("weights", "loss")] == ["held", "held"]
    assert [results(verdict, "faster")[check] for check in ("weights", "loss")] == ["violated", "violated"]
    assert finding(verdict, "faster", "weights")["value"] == pytest.approx(1, abs=0.25)
    assert verdict["cause"]["kind"] == "update"
    assert code == 0
