"""A new scale is one row of its table, and needs no file."""

import json

from tests.support import extended_copy, repro, write_case

TOY = 'ScaleSpec("toy", "none", cannot_record=("gpu_memory", "gpu_time", "growth"))'


def test_a_new_scale_can_be_chosen_and_claimed_and_decides_what_its_row_says():
    extended = extended_copy({}, "scales", TOY)

    def plan(**keys):
        result = repro("show", write_case(**keys), "--scale", "toy", "--json", **extended)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    of_values = plan(bug={"violates": ["loss"], "shows_at": ["toy"]})
    of_growth = plan(invariants=["memory_growth"])

    job = of_values["variants"]["first"]["jobs"]["values"]
    assert (of_values["scale"], job["device"], job["backend"]) == ("toy", "cpu", "gloo")
    assert (of_values["variants"]["first"]["cannot_run"], of_values["a_pass_is_inconclusive_because"]) == (None, [])
    assert "cannot decide this" in of_growth["variants"]["first"]["cannot_run"]
    assert "toy" in json.loads(repro("doctor", "--json", **extended).stdout)["scales"]
    assert repro("show", "case.yaml", "--scale", "toy").returncode == 2
