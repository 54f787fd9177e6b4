import json
import signal
from pathlib import Path

import pytest

from repro.case.invariants import Bug
from repro.checks.completes import matches_signature
from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.protocol.records import Exit, LaunchRecord, Outcome
from repro.results.failures import Failure
from tests.support import WORKLOAD, results
from tests.synthetic import Training, prepare, verdict_of, write_pass

PEER = Outcome(10.0, "RuntimeError: Connection closed by peer")
FAILED = LaunchRecord("exited", code=1)


def verdict_on(*ranks, launch=FAILED, phase="backward", output=b"", **keys):
    """The verdict on one variant, given how each of its ranks ended."""
    plan = prepare(variants={"only": {}}, invariants=[], **keys)
    folder = Path("records/only/values")
    write_json(folder / records.LAUNCH, launch)
    for rank, end in enumerate(ranks):
        here = records.rank_folder(folder, rank)
        append_json(here / records.EVENTS, records.Event(1.0, 1, "main", phase, 2))
        if end:
            write_json(here / (records.EXIT if isinstance(end, Exit) else records.OUTCOME), end)
        (here / records.OUTPUT).write_bytes(output)
    return verdict_of(plan)


def ended(*ranks, **keys):
    """The failure and the result of `completes`, given how each rank ended."""
    verdict = verdict_on(*ranks, **keys)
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
        ("ImportError: /cache/c.so: failed to map segment from shared object", "unsupported"),
        ("OSError: [Errno 30] Read-only file system: '/cache'", "unsupported"),
        ("RuntimeError: unable to write to file </torch_1_2_0>: Success (0)", "unsupported"),
        ("RuntimeError: DataLoader worker (pid 3) is killed by signal: Bus error.", "unsupported"),
        ("RuntimeError: received 0 items of ancdata", "unsupported"),
        ("AcceleratorError: CUDA error: uncorrectable ECC error encountered", "unsupported"),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution", "unsupported"),
        ("RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.", "unsupported"),
        ("InductorError: CalledProcessError: Command '['/usr/bin/gcc', '/tmp/t/main.c']' returned 1", "unsupported"),
        ("DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'", "device_oom"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "device_oom"),
        ("RuntimeError: CUDA driver error: out of memory", "device_oom"),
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


def test_a_library_that_exits_for_a_fault_of_the_machine_is_not_the_bug():
    output = b"libgomp: Thread creation failed: Resource temporarily unavailable"
    assert ended(Exit(8.0, 1), None, output=output) == ("unsupported", 0, "inconclusive")


def test_an_absurd_size_in_an_error_is_left_out():
    assert ended(Outcome(8.0, f"CUDA out of memory. Tried to allocate {'9' * 400} GiB"), None)[0] == "device_oom"


def test_a_typo_that_the_reference_shows_does_not_count_in_a_compilers_disguise():
    Path("bug.py").write_text(WORKLOAD)
    plan = prepare(model=None, workload="bug.py", flags=None, invariants=[], bug={"violates": ["completes"]})
    errors = {"first": raised("NameError: x", ("case/bug.py", "forward")), "second": raised("Unsupported: x", IN_TORCH)}
    for variant, outcome in errors.items():
        folder = Path("records", variant, "values", "rank-0")
        append_json(folder / records.EVENTS, records.Event(1.0, 1, "main", "forward", 1))
        write_json(folder / records.OUTCOME, outcome)
    assert verdict_of(plan)["status"] == "inconclusive"


def test_a_bus_error_is_the_machines():
    assert ended(Exit(8.0, -signal.SIGBUS), None) == ("unsupported", 0, "inconclusive")


def test_an_error_that_wraps_a_fault_of_the_machine_is_the_machines():
    trace = "OSError: [Errno 24] Too many open files\n\nThe above exception was the direct cause of the following"
    assert ended(Outcome(8.0, "RuntimeError: compiling failed", trace), None)[2] == "inconclusive"


WATCHDOG = b"[rank0]:[E1 NCCL.cpp:1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=BROADCAST)"


@pytest.mark.parametrize(
    ("bug", "status"), [({"violates": ["completes"]}, "inconclusive"), ({"error": "Watchdog"}, "reproduced")]
)
def test_an_abort_by_nccls_watchdog_names_the_collective_and_counts_only_if_reported(bug, status):
    verdict = verdict_on(Exit(8.0, -signal.SIGABRT), None, output=WATCHDOG, bug=bug)
    assert (verdict["status"], "SeqNum=7, OpType=BROADCAST" in verdict["findings"][0]["summary"]) == (status, True)


def raised(error, *frames):
    lines = [f'  File "/tmp/repro-x/{file}", line 1, in {function}\n    code' for file, function in frames]
    return Outcome(8.0, error, "\n".join(["Traceback (most recent call last):", *lines, error]))


IN_CASE, IN_TORCH = ("case/train.py", "<module>"), ("torch/nn/module.py", "forward")


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        (raised("FileNotFoundError: data.bin", IN_CASE, IN_TORCH), "inconclusive"),
        (raised("ImportError: cannot import name 'x'", IN_CASE), "inconclusive"),
        (raised("NameError: name 'modle' is not defined", IN_CASE), "inconclusive"),
        (raised("AttributeError: no attribute 'zeors'", IN_CASE, ("torch/__init__.py", "__getattr__")), "inconclusive"),
        (raised("TypeError: takes 2 arguments", IN_CASE, ("torch/nn/module.py", "_call_impl")), "inconclusive"),
        (raised("AttributeError: 'NoneType' has no attribute 'x'", IN_CASE, IN_TORCH), "reproduced"),
        (raised("AssertionError: the weights differ", IN_CASE), "reproduced"),
    ],
)
def test_a_mistake_in_the_case_is_the_bug_only_if_the_report_quotes_it(outcome, status):
    Path("train.py").write_text("")
    keys = {"model": None, "flags": None, "script": "train.py", "phase": "script"}

    assert verdict_on(outcome, None, bug={"violates": ["completes"]}, **keys)["status"] == status
    assert verdict_on(outcome, None, bug={"error": outcome.error}, **keys)["status"] == "reproduced"


@pytest.mark.parametrize("text", ["caf\udce9.txt", "\x1b[1;31mcafe\x1b[0m", "\x1b]8;;http://x\x07cafe\x00"])
def test_any_text_of_a_rank_gives_a_verdict_without_terminal_codes(text):
    verdict = verdict_on(Outcome(8.0, f"ValueError: cannot read {text}"), None, bug={"error": "cannot read caf"})
    assert (verdict["status"], "\\u001b" in json.dumps(verdict)) == ("reproduced", False)


def test_a_mismatch_of_collectives_keeps_both_shapes():
    options = "TensorOptions(dtype=float (default), " + "layout=Strided (default), " * 20 + "memory_format=(nullopt))"
    first, second = (f"CollectiveFingerPrint(TensorShape=[{size}], TensorDeviceTypes={options})" for size in (4, 5))
    summary = Failure("crash", f"RuntimeError: Rank 0 runs {first}, but Rank 1 runs {second}.", 0).summary
    assert summary.endswith("(TensorShape=[4]), but Rank 1 runs CollectiveFingerPrint(TensorShape=[5]).")


def test_no_check_blames_the_records_of_a_launch_that_never_started():
    plan = prepare(invariants=["loss", "gradients", "weights", "finite"])
    write_pass(Path("records/first/values"), Training(), "main", plan.loaded.ranks)
    Path("records/second/values/job.json").unlink()
    write_json(Path("records/second/values/launch.json"), LaunchRecord("not_started", "the stack has no Thunder"))
    findings = {row["check"]: row for row in verdict_of(plan)["findings"] if row["variant"] == "second"}
    assert findings["loss"]["summary"] == "second did not start: the stack has no Thunder"
    assert not [row for row in findings.values() if row["result"] != "inconclusive" or "missing" in row["summary"]]
