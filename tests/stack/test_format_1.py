"""A bundle that the release of format 1 wrote still runs."""

import json

import pytest

from tests.support import FORMAT_1, run

pytestmark = pytest.mark.stack


def outcomes(verdict):
    findings = [(item["cell"], item["variant"], item["check"], item["result"]) for item in verdict["findings"]]
    return verdict["status"], findings, verdict["cause"]["kind"], verdict["cause"]["tensor"]


def test_a_stored_bundle_runs_again_to_the_same_findings():
    code, verdict = run(FORMAT_1 / "doubled-gradient.tar.gz")
    assert code == 0
    assert outcomes(verdict) == outcomes(json.loads((FORMAT_1 / "verdicts/doubled-gradient.json").read_text()))
