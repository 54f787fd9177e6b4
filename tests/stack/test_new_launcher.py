"""A launcher that was added with one file and one row runs real ranks on two nodes, to a verdict."""

import json
from pathlib import Path

import pytest

from tests import toy_launcher
from tests.support import extended_copy, results, run, write_site, write_workload_case

pytestmark = pytest.mark.stack


def test_a_workload_runs_on_its_nodes():
    source = Path(toy_launcher.__file__).read_text()
    with_toy = extended_copy({"launch/launchers/toy.py": source}, "launchers", toy_launcher.ROW)
    flags = {"distributed_mode": "ddp", "max_iters": 3}
    case = write_workload_case(flags=flags, nodes=2, gpus_per_node=1, variants={"only": {}}, invariants=["replicas"])

    code, verdict = run(case, "--site", write_site(launcher="toy", gpus_per_node=0), **with_toy)

    assert (code, results(verdict, "only")) == (0, {"completes": "held", "replicas": "held"})
    launch = json.loads(Path("out/records/only/values/launch.json").read_text())
    assert {node["name"]: node["ranks"] for node in launch["nodes"]} == {"toy node 0": [0], "toy node 1": [1]}
