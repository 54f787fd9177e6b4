"""The published JSON Schema of a verdict."""

import json
import math

import pytest
from jsonschema import Draft202012Validator

from repro.protocol.io import to_jsonable
from repro.verdict.judge import verdict_json_schema
from tests.support import FORMAT_1, ROOT
from tests.synthetic import Training, judged, prepare, tensors, verdict_of
from tests.unit.test_format_1 import printed_json, stored_run

SCHEMA = json.loads((ROOT / "docs" / "verdict.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)


def test_the_published_schema_is_valid_and_current():
    Draft202012Validator.check_schema(SCHEMA)
    assert verdict_json_schema() == SCHEMA, "run: make schemas"


@pytest.mark.parametrize("name", ["Finding", "Cause", "Failure", "MemoryRow", "MemoryGap", "Peak"])
def test_every_key_has_a_description(name):
    keys = SCHEMA["properties"] | SCHEMA["$defs"][name]["properties"]
    assert [key for key, schema in keys.items() if "description" not in schema] == []


@pytest.mark.parametrize("saved", sorted(FORMAT_1.glob("verdicts/*.json")), ids=lambda path: path.stem)
def test_a_stored_run_has_a_valid_verdict_then_and_now(saved):
    VALIDATOR.validate(json.loads(saved.read_text()))
    VALIDATOR.validate(printed_json("judge", stored_run(saved.stem), "--json"))


@pytest.mark.parametrize("second", [Training(), Training(losses=[5.5, math.nan, 9]), Training(start=tensors(9, 0.02))])
def test_a_verdict_on_made_up_records_is_valid(second):
    VALIDATOR.validate(judged(second))


def test_a_verdict_on_launches_that_never_ran_is_valid():
    verdict = verdict_of(prepare())
    assert verdict["failures"]
    VALIDATOR.validate(verdict)


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [
        *(({"value": to_jsonable(number)}, True) for number in (math.nan, math.inf, -math.inf)),
        ({"value": "large"}, False),
        ({"result": "passed"}, False),
        ({"check": "losses"}, False),
        ({"step": 1.5}, False),
    ],
)
def test_a_finding_with_a_wrong_value_is_invalid_and_one_with_a_nonfinite_number_is_not(change, is_valid):
    verdict = judged(Training())
    verdict["findings"][0] |= change
    assert VALIDATOR.is_valid(verdict) is is_valid


def test_a_verdict_without_a_status_is_invalid():
    verdict = judged(Training())
    del verdict["status"]
    assert not VALIDATOR.is_valid(verdict)
