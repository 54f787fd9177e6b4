"""Stand-ins for the programs of a cluster, and the launch requests that are tried on them."""

import os
from dataclasses import replace
from pathlib import Path

from repro.launch.base import InImage
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.run.scheduler import request_for
from tests.support import write_site
from tests.synthetic import LAPTOP

PYXIS_FAILURE = """\
slurmstepd: error: pyxis: child 4021 failed with error code: 1
slurmstepd: error: pyxis: {step}
slurmstepd: error: pyxis: printing enroot log file:
slurmstepd: error: pyxis:     [INFO] Querying registry for permission grant
{quoted}
slurmstepd: error: pyxis: couldn't start container
slurmstepd: error: pyxis: if the image has an unusual entrypoint, try using --no-container-entrypoint
slurmstepd: error: spank: required plugin spank_pyxis.so: task_init() failed with rc=-1
slurmstepd: error: Failed to invoke spank plugin stack
"""
"""The form of a node's log after pyxis has failed, according to its source and to its users' reports."""


def put_on_path(monkeypatch, **scripts):
    """Make a program of each shell script, named after its keyword with hyphens for underscores."""
    folder = Path("stand-ins").resolve()
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        program = folder / name.replace("_", "-")
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def slurm_request(image="registry.example/repro:1", **site):
    """Return the request of a launch on two nodes under Slurm, whose folder is the current one."""
    plan = make_plan(RunOptions("thunder-866", None, write_site(launcher="slurm", **site), 2, 2), LAPTOP)
    request = request_for(plan, plan.variants[0], plan.variants[0].launches[0], Path(), InImage(image, "key"))
    return replace(request, folder=Path())
