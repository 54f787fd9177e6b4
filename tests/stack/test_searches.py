"""Bisect and shrink on real bugs and real builds."""

import json
from pathlib import Path

import pytest
import yaml

from tests.stack import planted
from tests.support import repro, run, write_case

pytestmark = pytest.mark.stack


def searched(*arguments):
    result = repro(*arguments, "--json", "--fresh")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("case", "ends", "before", "after"),
    [
        pytest.param(
            "thunder-2543",
            ["0.2.5", "0.2.6"],
            "0.2.6.dev20251012",
            "0.2.6.dev20251019",
            marks=pytest.mark.further_stack,
        ),
        pytest.param(
            "thunder-1092",
            ["0.2.0.dev20240825", "0.2.0.dev20240908"],
            "0.2.0.dev20240901",
            "0.2.0.dev20240908",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_fix_is_found_between_two_weekly_builds_on_one_torch(case, ends, before, after):
    arguments = ["bisect", case, "--package", "lightning-thunder", "--from", ends[0], "--to", ends[1], "--jobs", 2]
    arguments += ["--ranks-per-node", 2] if case == "thunder-1092" else []

    code, result = searched(*arguments)

    assert (code, result["kind"], result["before"], result["after"]) == (0, "fix", before, after)
    assert result["after_date"].replace("-", "") == after[-8:] and f"`{after}`" in result["text"]
    locks = [lock.read_text() for probe in result["probes"] for lock in Path(probe["folder"]).rglob("lock.txt")]
    assert len({line for lock in locks for line in lock.splitlines() if line.startswith("torch==")}) == 1
    again = json.loads(repro(*arguments, "--json").stdout)
    assert (again["after"], {probe["cached"] for probe in again["probes"]}) == (after, {True})


def test_a_planted_crash_shrinks_to_the_rank_and_the_step_that_it_needs():
    keys = {"variants": {"only": {"env": planted("crash")}}, "invariants": [], "gpus_per_node": 3}
    case = write_case(bug={"error": "ZeroDivisionError", "shows_at": ["cpu"]}, config={"block_size": 2}, **keys)

    code, result = searched("shrink", case)

    shrunk = yaml.safe_load(Path(result["file"]).read_text())
    assert (code, result["finished"], shrunk["gpus_per_node"], shrunk["flags"]["max_iters"]) == (0, True, 2, 2)
    assert {"ranks", "steps"} <= {setting["name"] for setting in result["necessary"]}
    assert run(result["file"])[1]["status"] == "reproduced"


@pytest.mark.long
def test_a_crash_shrinks_to_one_layer_on_two_ranks_that_do_not_divide_the_vocabulary():
    code, result = searched("shrink", "thunder-1092", "--ranks-per-node", 2, "--budget", 1100)

    case = yaml.safe_load(Path(result["file"]).read_text())
    assert (code, result["finished"], case["gpus_per_node"], case["config"]["n_layer"]) == (0, True, 2, 1)
    necessary = {setting["name"] for setting in result["necessary"]}
    assert necessary >= {"ranks", "indivisible vocabulary", "flags.compile", "flags.distributed_mode"}
    assert "shard_mode" not in case["flags"]
    assert run(result["file"])[1]["status"] == "reproduced"
