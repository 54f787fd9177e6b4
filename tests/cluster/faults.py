"""Helpers for the tests that break a node in the middle of a run, and check that this never counts as the bug."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.cluster import BASE
from tests.stack import planted
from tests.support import REPRO, ROOT, repro, wait_for, write_case, write_site

LAUNCH = Path("out/records/only/values")
PLANT = f"--volume={ROOT}/tests/plant:{ROOT}/tests/plant:ro"


def endless(fault=None, **keys):
    """Write a two-node case that trains almost for ever, and for which any crash or hang would be the bug."""
    stated = {
        "variants": {"only": {"env": planted(fault) if fault else {}}},
        "nodes": 2,
        "gpus_per_node": 1,
        "flags": {"distributed_mode": "fsdp", "max_iters": 10**5, "n_layers": 1},
        "invariants": [],
        "bug": {"violates": ["completes"], "shows_at": ["cpu"]},
    }
    return write_case(**stated | keys)


def docker_site(**keys):
    """Write a site that runs in containers of the test base image, and notices a silent node quickly."""
    return write_site(**{"runtime": "docker", "base_image": BASE, "deadlines": {"silence": 10}} | keys)


@contextmanager
def training(case, site, until=(LAUNCH / "rank-1/main/steps.jsonl").exists, options=("--scale", "cpu")):
    """Start a run, enter the block once node 1 has trained a step, and leave it once the run has ended."""
    command = [*REPRO, "run", case, "--site", site, *options, "--out", "out"]
    host = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: until() or host.poll() is not None, 1200)
        assert host.poll() is None, repro("judge", "out").stdout
        yield host
        host.wait(300)
    finally:
        host.terminate()
        host.wait()


def failure(trained=True):
    """Check that the run in ./out is inconclusive, and return the kind, the node and the message of its failure."""
    judged = repro("judge", "out", "--json")
    verdict = json.loads(judged.stdout)
    assert (judged.returncode, verdict["status"], verdict["cause"]) == (3, "inconclusive", None)
    assert bool(list(LAUNCH.glob("rank-1/main/steps.jsonl"))) == trained
    reported = verdict["failures"]["only"]
    return reported["kind"], reported["node"], reported["message"]
