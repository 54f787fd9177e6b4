"""A run that would go on for ever, on a case for which any crash or hang would be the bug."""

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
    return write_site(**{"runtime": "docker", "base_image": BASE, "deadlines": {"silence": 10}} | keys)


@contextmanager
def training(case, site, until=(LAUNCH / "rank-1/main/steps.jsonl").exists):
    """Enters once node 1 has trained a step, and leaves once the run has ended."""
    command = [*REPRO, "run", case, "--site", site, "--scale", "cpu", "--out", "out"]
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
    """That of the variant `only`, once it is known not to count as the bug."""
    judged = repro("judge", "out", "--json")
    verdict = json.loads(judged.stdout)
    assert (judged.returncode, verdict["status"], verdict["cause"]) == (3, "inconclusive", None)
    assert bool(list(LAUNCH.glob("rank-1/main/steps.jsonl"))) == trained
    found = verdict["failures"]["only"]
    return found["kind"], found["node"], found["message"]
