from pathlib import Path

import pytest

from repro.case.invariants import Bug
from repro.checks.completes import matches_signature
from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.protocol.records import Exit, LaunchRecord, Outcome
from repro.results.failures import Failure
from tests.support import results
from tests.synthetic import prepare, verdict_of

PEER = Outcome(10.0, "RuntimeError: Connection closed by peer")
FAILED = LaunchRecord("exited", code=1)


def ended(*ranks, launch=FAILED, phase="backward", bug=None):
    """The failure and the result of `completes`, given how each rank ended."""
    plan = prepare(variants={"only": {}}, invariants=[], bug=bug)
    folder = Path("records/only/values")
    write_json(folder / records.LAUNCH, launch)
    for rank, end in enumerate(ranks):
        here = records.rank_folder(folder, rank)
        append_json(here / records.EVENTS, records.Event(1.0, 1, "main", phase, 2))
        if end:
            write_json(here / (records.EXIT if isinstance(end, Exit) else records.OUTCOME), end)
    verdict = verdict_of(plan)
    failure = verdict["failures"]["only"]
    return failure["kind"], failure["rank"], results(verdict, "only")["completes"]


def test_the_earliest_error_is_the_cause():
    assert ended(PEER, Outcome(8.0, "TypeError: unhashable")) == ("crash", 1, "violated")


def test_a_death_seen_just_after_a_peers_error_still_came_first():
    assert ended(PEER, Exit(10.1, -9)) == ("killed", 1, "inconclusive")


def test_an_abort_after_the_failing_rank_has_left_is_a_consequence():
    assert ended(Exit(10.5, -6), Outcome(8.0, "TypeError: unhashable")) == ("crash", 1, "violated")


def test_a_kill_is_for_memory_where_the_kernel_says_so():
    assert ended(PEER, Exit(9.9, -9), launch=LaunchRecord("exited", code=1, oom_kills=1)) == (
        "oom_kill",
        1,
        "inconclusive",
    )


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("InductorError: InvalidCxxCompiler: No working C++ compiler found", "unsupported"),
        ("ModuleNotFoundError: No module named 'triton'", "unsupported"),
        ("ImportError: libnvrtc.so.12: cannot open shared object file", "unsupported"),
        ("OSError: [Errno 28] No space left on device", "unsupported"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "host_oom"),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "device_oom"),
    ],
)
def test_a_limit_of_the_machine_never_violates_completes(error, kind):
    assert ended(Outcome(8.0, error), None, bug={"violates": ["completes"]}) == (kind, 0, "inconclusive")


@pytest.mark.parametrize("phase", ["import", "connect", "build", "record"])
def test_an_error_outside_training_is_not_the_bug(phase):
    assert ended(Outcome(8.0, "AttributeError: align_as"), None, phase=phase)[2] == "inconclusive"


def test_a_signature_may_be_any_line_of_the_traceback_but_its_source():
    trace = "Traceback:\n  File x\n    raise Unsupported(name)\ntorch._dynamo.exc.Unsupported: call_function\n"
    failure = Failure("crash", "Unsupported: call_function", 1, "forward", 1, {1: trace})
    assert matches_signature(failure, Bug(error="torch._dynamo.exc.Unsupported: call_function"))
    assert not matches_signature(failure, Bug(error="raise Unsupported"))


def test_the_hosts_memory_is_not_the_gpus():
    assert not matches_signature(Failure("host_oom", "MemoryError: out of memory"), Bug(error="out of memory"))


def test_a_paused_rank_is_not_a_hang():
    assert ended(None, None, launch=LaunchRecord("stalled", paused_ranks=[1])) == ("killed", 1, "inconclusive")


def test_a_stack_that_cannot_be_imported_is_a_limit():
    assert ended() == ("unsupported", None, "inconclusive")
