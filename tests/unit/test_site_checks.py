"""The checks of `repro doctor --site` that need real GPUs, on made-up records of two nodes with two ranks each."""

from dataclasses import replace
from pathlib import Path

import pytest

from repro.protocol import records, site_probe
from repro.protocol.io import write_json, write_text
from repro.results.reader import LaunchRecords
from repro.verdict.site_checks import ExpectedGpus, check_nodes
from repro.worker.flight_recorder import recorder_variables
from tests.synthetic import GPUS, Training, prepare, verdict_of, write_pass

LAUNCH = Path("records/first/values")
NODES = [records.Node("node 0", [0, 1]), records.Node("node 1", [2, 3])]
NODE = site_probe.NodeFacts(10**11, None, {}, [], ["lo", "eth0", "ib0"], {}, ["mlx5_0"], True)
GPU = site_probe.GpuFacts("2.10.0", (12, 8), (13, 0), 2, "H100", 85 * 10**9, 84 * 10**9, (9, 0))
SUM = site_probe.AllReduce(None, 10**8, 0, 0.01)
IB = "a:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB ib0:192.0.2.1<0>\n"
IB += "a:1:2 [0] NCCL INFO Using network IB\n"
TCP = "a:1:1 [0] NCCL INFO NET/IB : No device found.\na:1:1 [0] NCCL INFO NET/Socket : Using [0]eth0:192.0.2.1<0>\n"
TCP += "a:1:2 [0] NCCL INFO Using network Socket\n"


def checked(node=None, gpu=None, total=None, log=IB, stated=None, gpus=2, options=None):
    """Return the findings that are not ok, after the given changes to the records of node 1."""
    prepare(options or {"scale": "full"}, GPUS, gpus_per_node=4)
    write_json(LAUNCH / records.LAUNCH, records.LaunchRecord("exited", code=0, nodes=NODES))
    for rank in range(4):
        files = {
            site_probe.NODE_FACTS: (NODE, node),
            site_probe.GPU_FACTS: (GPU, gpu),
            site_probe.ALL_REDUCE: (SUM, total),
        }
        for name, (record, changes) in (files | {site_probe.CONNECTION: (site_probe.Connection(None), None)}).items():
            write_json(LAUNCH / f"rank-{rank}" / name, replace(record, **changes) if changes and rank > 1 else record)
        write_text(LAUNCH / f"rank-{rank}" / records.NCCL_LOG, log if rank > 1 else IB)
    findings = check_nodes(LaunchRecords("the job", LAUNCH), ExpectedGpus(gpus, stated))
    assert len(findings) == 20
    return [finding for finding in findings if finding.result in ("warning", "failed")]


def test_sound_nodes_have_no_fault():
    assert checked(stated=85 * 10**9) == []


@pytest.mark.parametrize(
    ("changes", "check", "result", "says"),
    [
        ({"gpu": {"driver_cuda": (11, 8)}}, "driver", "failed", "supports CUDA 11.8, and torch is built for 12.8"),
        ({"gpu": {"driver_cuda": (12, 2)}}, "driver", "warning", "may refuse what nvFuser and Triton compile"),
        ({"gpu": {"built_for_cuda": None}}, "driver", "failed", "built without CUDA"),
        ({"gpu": {"count": 1}}, "GPUs", "failed", "the ranks see 1 GPU"),
        ({"gpu": {"error": "uncorrectable ECC error"}}, "GPUs", "failed", "GPU 0 cannot be used: uncorrectable"),
        ({"gpu": {"name": "A100"}}, "GPUs", "failed", "and rank 0 has H100"),
        ({"gpu": {"capability": (7, 0)}}, "GPUs", "failed", "without bfloat16"),
        ({"gpu": {"total_bytes": 42e9}, "stated": 80e9}, "GPUs", "failed", "this site assumes 80.00 GB"),
        ({"gpu": {"error": "no stand-in"}, "options": {"rehearse": True}}, "start", "failed", "virtual GPU cannot be"),
        ({"gpu": {"free_bytes": 10**9}}, "GPUs", "warning", "other programs hold memory on GPU 0 and 1"),
        ({"node": {"missing_build_tools": ["Python.h"]}}, "compiler", "warning", "lacks Python.h"),
        ({"node": {"locked_memory_bytes": 8e6, "has_rdma_devices": False}}, "locked memory", "warning", "8.0 MB"),
        ({"total": {"error": "NCCL error\nLast error: x"}}, "all-reduce", "failed", "NCCL error Last error: x"),
        ({"log": TCP}, "transport", "warning", "TCP sockets on eth0, although the node has mlx5_0"),
    ],
)
def test_a_fault_is_named_with_its_node_and_a_remedy(changes, check, result, says):
    (finding,) = checked(**changes)
    assert (finding.check, finding.node, finding.result, bool(finding.remedy)) == (check, "node 1", result, True)
    assert says in finding.detail


def test_the_gpus_are_counted_against_the_site_and_not_against_the_ranks():
    assert {finding.detail for finding in checked(gpus=8)} == {"the ranks see 2 GPUs, and the site states 8"}


@pytest.mark.parametrize(
    ("value", "matches"),
    [("ib", True), ("=ib", False), ("bond,=x", False), ("=eth0,x", True), ("^lo,docker", True), ("^lo,eth,ib", False)],
)
def test_nccl_socket_ifname_is_read_as_nccl_reads_it(value, matches):
    assert (checked(node={"interface_variables": {"NCCL_SOCKET_IFNAME": value}}) == []) == matches


@pytest.mark.parametrize(("file", "log"), [(records.NCCL_LOG, TCP), (records.OUTPUT, IB)])
def test_a_run_on_several_nodes_notes_the_network_that_nccl_chose(file, log):
    plan = prepare({"scale": "full"}, GPUS, gpus_per_node=4, variants={"first": {}}, invariants=[])
    write_pass(LAUNCH, Training(), "main", 4)
    write_json(LAUNCH / records.LAUNCH, records.LaunchRecord("exited", code=0, nodes=NODES))
    write_text(LAUNCH / "rank-2" / file, log)

    network = "TCP sockets on eth0" if log == TCP else "the network IB on mlx5_0 and mlx5_1"
    assert f"NCCL used {network} between the nodes" in verdict_of(plan)["notes"]


@pytest.mark.parametrize(("torch", "needs_old_name"), [("2.4.0a0+f70bd71a48.nv24.6", True), ("2.11.0+cu130", False)])
def test_the_recorders_old_variable_is_not_set_for_a_torch_that_warns_of_it(monkeypatch, torch, needs_old_name):
    write_text(Path("torch-0.dist-info/METADATA"), f"Name: torch\nVersion: {torch}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("LOCAL_RANK", "0")
    variables = recorder_variables(Path(), needs_log=False)
    assert ("TORCH_FR_BUFFER_SIZE" in variables, "TORCH_NCCL_TRACE_BUFFER_SIZE" in variables) == (True, needs_old_name)


def test_the_users_own_settings_of_the_recorder_and_the_log_stay(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert {"TORCH_NCCL_TRACE_BUFFER_SIZE", "NCCL_DEBUG_FILE"} <= set(recorder_variables(Path(), needs_log=False))

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")

    assert not {"TORCH_NCCL_TRACE_BUFFER_SIZE", "NCCL_DEBUG_FILE"} & set(recorder_variables(Path(), needs_log=False))
    assert recorder_variables(Path(), needs_log=True)["NCCL_DEBUG"] == "INFO"
