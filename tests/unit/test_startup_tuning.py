"""The tuning changes the whole process, so each test tries it in a new interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from repro.protocol.io import write_json
from repro.protocol.job import (
    FORMAT,
    CompilerConfig,
    Job,
    ModelConfig,
    ProfilingConfig,
    ShardingConfig,
    TrainingConfig,
)

PROBE = """
import dis, gc, json, os, pathlib
from repro.protocol.job import Job
from repro.worker import startup_tuning

job, untouched = Job.from_json(pathlib.Path("job.json").read_text()), dict(vars(dis))
with startup_tuning.importing_for_fork(job):
    collects = [gc.isenabled()]
collects.append(gc.isenabled())
startup_tuning.after_step(job)
collects.append(gc.isenabled())
assert vars(dis) == untouched
print(json.dumps([collects, gc.get_freeze_count() > 1000, os.sched_getscheduler(0)]))
"""
MODEL = ModelConfig("any", {}, False, None, False)
TRAINING = TrainingConfig(1, 0, 1, 1, 1, False, False, False, False, 0, 0.1, 0.0, [0.9, 0.9])
THUNDER = CompilerConfig("thunder_jit", [])
JOB = Job(FORMAT, "cpu", "gloo", 2, MODEL, ShardingConfig("none"), THUNDER, TRAINING, [], "float32", 1, 1.0, None)
INHERITED = os.sched_getscheduler(0)


@pytest.mark.parametrize(
    ("changes", "collects", "is_frozen", "policy"),
    [
        ({}, [False, False, True], True, os.SCHED_BATCH),
        ({"compiler": CompilerConfig("eager", [])}, [False, True, True], True, os.SCHED_BATCH),
        ({"model": replace(MODEL, kind="workload")}, [False, True, True], True, INHERITED),
        ({"measuring": ProfilingConfig(0, False, False)}, [True, True, True], False, INHERITED),
    ],
    ids=["thunder", "eager", "workload", "measuring"],
)
def test_a_job_gets_only_the_tuning_that_cannot_affect_it(changes, collects, is_frozen, policy):
    write_json(Path("job.json"), replace(JOB, **changes))

    output = subprocess.check_output([sys.executable, "-c", PROBE])

    assert json.loads(output) == [collects, is_frozen, policy]
