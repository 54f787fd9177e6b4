"""The stand-in for rank 0, which the product uses on a GPU, run on the CPU."""

import json
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from repro.launch.base import LaunchRequest
from repro.launch.launchers.local import LAUNCHER
from repro.launch.site import Site
from repro.results.reader import LaunchRecords
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from tests.support import NEWEST, OLDEST, write_case
from tests.synthetic import LAPTOP

pytestmark = pytest.mark.stack


@pytest.mark.parametrize(("stack", "mode"), [(OLDEST, "ddp"), (NEWEST, "ddp"), (OLDEST, "fsdp")])
def test_one_process_trains_as_rank_0_of_sixteen(stack, mode):
    flags = {"distributed_mode": mode, "max_iters": 3}
    case = write_case(stack=stack, flags=flags, gpus_per_node=16, variants={"only": {}}, invariants=["memory_growth"])
    (planned,) = make_plan(RunOptions(str(case)), LAPTOP).variants
    stack = planned.resolved_stack.installed_in_venv(print)
    job = replace(planned.launches[0].job, backend="fake")

    request = LaunchRequest(job, Path("out"), 1, stack.interpreter, {}, 600, Site())
    LAUNCHER.launch(request, SimpleNamespace(entered=print, stop=threading.Event()))

    assert json.loads(Path("out/rank-0/outcome.json").read_text())["error"] is None
    assert [len(ranks) for ranks in LaunchRecords("only", Path("out")).passes["main"].steps] == [1, 1, 1]
