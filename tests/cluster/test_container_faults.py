"""A fault of a container, its daemon or the network is never the bug, and a crash or a hang of a rank still is."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.cluster import MARKS
from tests.cluster.daemons import need_programs
from tests.cluster.faults import LAUNCH, PLANT, docker_site, endless, failure, training
from tests.support import repro, run, wait_for

pytestmark = MARKS


def test_a_killed_node(dockerd):
    with training(endless(), docker_site()) as host:
        dockerd("kill", name := dockerd.node(1))

    assert failure() == ("node_failed", f"node 1 ({name})", "it was killed (SIGKILL)")
    assert host.returncode == 3
    assert f"node 1 ({name}) failed: it was killed" in Path("out/report.txt").read_text()


def test_a_paused_node_is_not_a_hang_even_when_the_case_times_out_first(dockerd):
    with training(endless(timeout=20), docker_site(deadlines={"silence": 30})):
        dockerd("pause", name := dockerd.node(1))

    assert failure() == ("node_failed", f"node 1 ({name})", "its container is paused")


def test_a_node_cut_off_from_the_network_is_not_a_hang(dockerd):
    with training(endless(timeout=20), docker_site()):
        name = dockerd.node(1)
        dockerd("network", "disconnect", name.removesuffix("-1"), name)

    kind, node, message = failure()
    assert kind == "node_failed"
    assert (node[:6], message[:22]) in [("node 1", "it cannot reach node 0"), ("node 0", "it cannot reach node 1")]


def test_a_broken_path_between_two_of_three_nodes_is_not_a_hang(dockerd):
    need_programs("nsenter", "ip")
    with training(endless(timeout=20, nodes=3), docker_site()):
        pid = dockerd("inspect", "--format={{.State.Pid}}", dockerd.node(1))
        address = dockerd(
            "inspect", "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", dockerd.node(2)
        )
        nobody = ["lladdr", "02:00:00:00:00:99", "dev", "eth0", "nud", "permanent"]
        subprocess.run(["nsenter", "-t", pid, "-n", "ip", "neigh", "replace", address, *nobody], check=True)

    kind, node, message = failure()
    assert kind == "node_failed"
    assert (node[:6], message[:22]) in [("node 1", "it cannot reach node 2"), ("node 2", "it cannot reach node 1")]


def test_a_docker_daemon_that_freezes_for_a_while_makes_no_hang(dockerd):
    case = endless("dawdle", timeout=12, flags={"distributed_mode": "fsdp", "max_iters": 8, "n_layers": 1})
    with training(case, docker_site(options={"docker": [PLANT]}, deadlines={})):
        dockerd.daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(16)
        dockerd.daemon.process.send_signal(signal.SIGCONT)

    assert json.loads(Path("out/verdict.json").read_text())["status"] == "not_reproduced"


def test_a_node_that_never_starts(dockerd, tmp_path):
    (tmp_path / "stall").write_text("if grep -qaP 'node\\x001' /proc/$PPID/cmdline; then sleep 3600; fi\n")
    options = [f"--volume={tmp_path}/stall:/stall:ro", "--env=BASH_ENV=/stall"]

    run(endless(), "--site", docker_site(options={"docker": options}, deadlines={"start": 20}))

    kind, node, message = failure(trained=False)
    assert (kind, node[:6], message) == ("node_failed", "node 1", "it did not start within 20 s")


def test_a_container_out_of_memory(dockerd):
    run(endless("oom"), "--site", docker_site(options={"docker": [PLANT, "--memory=1g", "--memory-swap=1g"]}))

    kind, node, message = failure()
    assert (kind, node[:6], message) == ("oom_kill", "node 1", "its container ran out of memory")


def test_a_docker_daemon_with_no_gpu_runtime(dockerd):
    if "nvidia" in dockerd("info", "--format={{.Runtimes}}"):
        pytest.skip("this Docker daemon has NVIDIA's runtime")

    _, verdict = run(endless(nodes=1), "--site", docker_site(gpus_per_node=1, ulimits={"memlock": None}))

    kind, node, message = failure(trained=False)
    assert (verdict["scale"], kind, node[:6]) == ("full", "node_failed", "node 0")
    assert message.startswith("its Docker daemon has no GPU runtime")


def test_a_stopped_docker_daemon(dockerd, pulled_into, pushed):
    hosts = [dockerd.address, {"engine": pulled_into.address, "address": "localhost"}]
    site = docker_site(launcher="hosts", hosts=hosts, image=pushed["pushed"])
    try:
        with training(endless(), site):
            pulled_into.stop()
        before_it_began = repro("run", endless(), "--site", site, "--scale", "cpu")
    finally:
        pulled_into.start()

    cause = f"its Docker daemon, {pulled_into.address}, has stopped answering"
    assert failure() == ("node_failed", "node 1 (localhost)", cause)
    assert pulled_into.leftovers() == []
    assert (before_it_began.returncode, "is it running?" in " ".join(before_it_began.stdout.split())) == (3, True)


def test_ctrl_c(dockerd):
    with training(endless(), docker_site()) as host:
        assert len(dockerd.leftovers()) == 3
        host.send_signal(signal.SIGINT)

    assert host.returncode == 130
    assert failure() == ("not_run", None, "the run was interrupted")


def test_nodes_end_with_a_killed_host_and_the_next_run_removes_their_network(dockerd):
    with training(endless(), docker_site()) as host:
        host.kill()
    wait_for(lambda: not dockerd("ps", "--all", "--quiet"), 120)
    assert len(dockerd.leftovers()) == 1

    repro("run", endless(nodes=1), "--site", docker_site(options={"docker": ["--entrypoint=false"]}))

    assert dockerd.leftovers() == []


def test_a_crash_on_one_node_is_still_the_bug(dockerd):
    case = endless("crash", gpus_per_node=2, env={"PLANT_RANK": "3"})

    code, verdict = run(case, "--site", docker_site(options={"docker": [PLANT]}))

    reported = verdict["failures"]["only"]
    assert (code, verdict["status"]) == (0, "reproduced")
    assert (reported["kind"], reported["rank"], reported["node"][:6], reported["step"]) == ("crash", 3, "node 1", 2)
    assert "ZeroDivisionError" in (LAUNCH / "rank-3/output.log").read_text()


def test_a_hang_across_nodes_has_every_ranks_stack(dockerd):
    code, verdict = run(endless("hang", timeout=20), "--site", docker_site(options={"docker": [PLANT]}))

    reported = verdict["failures"]["only"]
    assert (code, reported["kind"], reported["rank"]) == (0, "hang", 1)
    frames = [("run_rank" in stack, "sleep_for_ever" in stack) for stack in reported["stacks"].values()]
    assert frames == [(True, False), (True, True)]
