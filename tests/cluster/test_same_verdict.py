"""thunder-866 gets the same verdict wherever its ranks run.

The tests use two ranks, or as many as $REPRO_TEST_RANKS says. The bug report has eight.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster import BASE, MARKS
from tests.support import ROOT, repro, run, write_case, write_site

pytestmark = MARKS
RANKS = int(os.environ.get("REPRO_TEST_RANKS", 2))
ONE_NODE = ["--scale=cpu", f"--ranks-per-node={RANKS}"]
TWO_NODES = ["--scale=cpu", "--nodes=2", f"--ranks-per-node={RANKS // 2}"]


def answer(verdict):
    """Return what must be equal everywhere. Values are rounded, because an image judges with its own NumPy."""
    compared = {key: verdict[key] for key in ("status", "as_expected", "stack_match", "findings", "cause")}
    return json.loads(json.dumps(compared), parse_float=lambda text: f"{float(text):.9g}")


@pytest.fixture(scope="module")
def from_a_venv(tmp_path_factory):
    result = repro("run", "thunder-866", *ONE_NODE, "--json", "--out", tmp_path_factory.mktemp("venv"))
    verdict = json.loads(result.stdout)
    assert (verdict["status"], verdict["cause"]["kind"], verdict["images"]) == ("reproduced", "initial_weights", [])
    return answer(verdict)


def nodes():
    """Return the ranks of each node of the run in ./out, by the node's name."""
    launch = json.loads(Path("out/records/thunder/values/launch.json").read_text())
    return {node["name"]: node["ranks"] for node in launch["nodes"]}


def test_one_container_through_make(dockerd, from_a_venv):
    site, out = write_site(runtime="docker", base_image=BASE).resolve(), Path("out").resolve()
    variables = ["CASE=thunder-866", f"SITE={site}", f"ARGS=--out {out} {' '.join(ONE_NODE)}"]

    subprocess.run(["make", "-C", ROOT, "repro", *variables], check=True)

    verdict = json.loads((out / "verdict.json").read_text())
    assert answer(verdict) == from_a_venv
    (image,) = verdict["images"]
    assert image["id"] == dockerd("inspect", "--format={{.Id}}", image["tag"])
    assert image["base"] == f"{BASE} {dockerd('inspect', '--format={{.Id}}', BASE)}"
    packages = json.loads((out / "records/thunder/values/rank-0/environment.json").read_text())["packages"]
    assert (packages["torch"], "pydantic" in packages) == ("2.4.0", False)


def test_two_containers(dockerd, from_a_venv):
    _, verdict = run("thunder-866", "--site", write_site(runtime="docker", base_image=BASE), *TWO_NODES)

    assert answer(verdict) == from_a_venv
    assert list(nodes().values()) == [list(range(RANKS // 2)), list(range(RANKS // 2, RANKS))]


def test_pulled_by_digest_and_run_offline_by_a_user(pulled_into, pushed, from_a_venv, tmp_path):
    mounted = tmp_path / "mounted"
    mounted.mkdir()
    os.chown(mounted, 4321, 4321)
    options = [] if RANKS == 8 else ONE_NODE

    printed = pulled_into("run", "--rm", "--network=none", f"--volume={mounted}:/work", pushed["pushed"], *options)

    assert "REPRODUCED, as the case expects" in printed
    (stored,) = mounted.glob("runs/*/verdict.json")
    verdict = json.loads(stored.read_text())
    assert answer(verdict) == from_a_venv
    assert verdict["images"][0]["tag"] == pushed["tag"]
    assert {path.stat().st_uid for path in mounted.rglob("*")} == {4321}


def test_two_docker_daemons(dockerd, pulled_into, registry, from_a_venv):
    hosts = [dockerd.address, pulled_into.address]
    site = write_site(runtime="docker", launcher="hosts", hosts=hosts, base_image=BASE, registry=f"{registry}/repro")

    _, verdict = run("thunder-866", "--site", site, *TWO_NODES)

    assert answer(verdict) == from_a_venv
    (image,) = verdict["images"]
    assert pulled_into("inspect", "--format={{.Id}}", image["reference"]) == image["id"]
    assert pulled_into.leftovers() == []


def test_two_slurm_nodes_with_docker(dockerd, slurm, pushed, from_a_venv):
    site = write_site(runtime="docker", launcher="slurm")
    arguments = ["thunder-866", "--site", site, "--image", pushed["pushed"], *TWO_NODES]
    printed = repro("run", *arguments, "--out", "out", "--dry-run").stdout

    _, verdict = run(*arguments)

    assert answer(verdict) == from_a_venv
    assert list(nodes()) == ["node 0 (n1)", "node 1 (n2)"]
    assert [(image["reference"], image["id"]) for image in verdict["images"]] == [(pushed["pushed"], pushed["id"])]
    assert Path("out/records/thunder/values/job.sbatch").read_text() in printed


def test_the_virtual_gpu_gives_one_figure_in_a_venv_and_in_a_container(dockerd):
    flags = {"distributed_mode": "fsdp", "max_iters": 2, "n_layers": 2}
    case = write_case(flags=flags, variants={"only": {}}, invariants=[{"check": "peak_memory", "max": "80 GB"}])
    site = write_site(runtime="docker", base_image=BASE)

    code, in_a_container = run(case, "--site", site)
    in_a_venv = json.loads(repro("run", case, "--json", "--out", "venv").stdout)

    assert (code, in_a_container["scale"], len(in_a_container["images"])) == (0, "virtual-gpu", 1)
    assert in_a_container["memory"][0]["peak"] == in_a_venv["memory"][0]["peak"]
    assert in_a_container["memory"][0]["peak"]["allocated"] > 10**10
