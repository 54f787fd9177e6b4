"""Site files, what they make of a plan, and `--dry-run`. Nothing here starts a daemon."""

import json
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from repro.launch.base import InImage
from repro.launch.runtimes import docker_run_options
from repro.launch.site import load_site
from repro.run.options import RunOptions
from repro.run.planner import make_plan
from repro.run.scheduler import request_for
from repro.stack.interpreter import InstalledStack
from repro.utils.errors import BadInput
from tests.support import NEWEST, ROOT, repro, run, write_case, write_site
from tests.synthetic import GPUS, LAPTOP

HOSTS = {"runtime": "docker", "launcher": "hosts", "hosts": ["unix:///nonexistent/a", "unix:///nonexistent/b"]}
HOSTILE = "$(touch pwned); `touch pwned` '\"\n#SBATCH --hold\nEND"


def commands(case, site, *arguments):
    """Return what `--dry-run` prints for the first launch, having checked that it makes no run folder."""
    result = repro("run", case, "--site", site, "--dry-run", "--json", "--out", "out", *arguments)
    assert result.returncode == 0, result.stderr
    assert not Path("out").exists()
    return json.loads(result.stdout)[0]["commands"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"runtime": "podman"}, "site.yaml:1: runtime: 'podman' is not valid"),
        ({"runtime": "pyxis"}, "site.yaml:1: the runtime pyxis needs `launcher: slurm`"),
        ({"launcher": "hosts"}, "site.yaml:1: the launcher hosts needs `runtime: docker`"),
        (HOSTS | {"hosts": []}, "list a Docker daemon for each node"),
        (HOSTS | {"launcher": "local"}, "site.yaml:3: `hosts` needs `launcher: hosts`"),
        (HOSTS | {"hosts": ["gpu-a"]}, "'gpu-a' is not a Docker address"),
        (HOSTS | {"hosts": ["unix:///a", "ssh://gpu-b.example"]}, "give unix:///a an `address`"),
        ({"base_image": "a\nRUN false"}, "is not an image"),
        ({"runtime": "docker", "image": "--privileged"}, "is not an image"),
        ({"registry": "registry.example/repro:1"}, "name a repository and no tag"),
        ({"squashfs_folder": "images"}, "give the absolute path of a folder"),
        ({"ulimits": {"memlok": 1}}, "did you mean 'memlock'"),
        ({"options": {"sbatch": ["--hold"]}}, "`options.sbatch` needs `launcher: slurm`"),
        ({"options": {"srun": ["--mem=0"]}}, "`options.srun` needs `launcher: slurm`"),
        ({"launcher": "slurm", "options": {"docker": ["--privileged"]}}, "`options.docker` needs `runtime: docker`"),
        ({"image": "repro:1"}, "`image` needs `runtime: docker` or `runtime: pyxis`"),
        ({"runtime": "docker", "image": "/shared/case.sqsh"}, "is not an image"),
        ({"env": {"RANK": "0"}}, "the launcher sets this variable"),
    ],
)
def test_a_bad_site_is_refused_with_its_line(keys, message):
    with pytest.raises(BadInput, match=r"site.yaml:\d") as error:
        load_site(write_site(**keys))
    assert message in str(error.value)


@pytest.mark.parametrize("site", sorted(ROOT.glob("sites/*.yaml")), ids=lambda path: path.stem)
def test_the_example_sites_give_a_plan(site):
    assert json.loads(repro("show", "thunder-866", "--site", site, "--json").stdout)["case"] == "thunder-866"


@pytest.mark.parametrize(
    ("site", "machine", "shape", "scale", "nodes"),
    [
        ({"runtime": "docker"}, GPUS, (2, 4), "full", 2),
        ({"runtime": "docker"}, GPUS, (2, 8), "one-gpu", 1),
        ({"runtime": "docker"}, LAPTOP, (3, 1), "cpu", 3),
        ({"launcher": "slurm"}, LAPTOP, (8, 8), "full", 8),
        ({"launcher": "slurm", "gpus_per_node": 4}, LAPTOP, (1, 8), "one-gpu", 1),
        ({"launcher": "slurm", "gpus_per_node": 0}, GPUS, (2, 3), "cpu", 2),
        (HOSTS, LAPTOP, (2, 8), "full", 2),
        (HOSTS, LAPTOP, (3, 2), "one-gpu", 1),
    ],
)
def test_the_site_decides_the_scale(site, machine, shape, scale, nodes):
    plan = make_plan(RunOptions("thunder-866", None, write_site(**site), *shape), machine)
    assert (plan.scale, plan.most_nodes) == (scale, nodes)


def test_a_key_that_the_runtime_ignores_is_noted():
    shown = json.loads(repro("show", "thunder-866", "--site", write_site(base_image="base:1"), "--json").stdout)
    assert shown["notes"] == ["the site's base_image has no effect with runtime venv"]


def test_containers_on_one_machine_get_gpus_of_their_own():
    machine = replace(GPUS, gpu_ids=tuple(f"GPU-{letter}" for letter in "abcdefgh"))
    plan = make_plan(RunOptions("thunder-866", None, write_site(runtime="docker"), 2, 3), machine)
    planned = plan.variants[0]

    request = request_for(plan, planned, planned.launches[0], Path("records"), InImage("any", "key"))

    seen = [request.variables_of(node)["CUDA_VISIBLE_DEVICES"] for node in range(2)]
    assert seen == ["GPU-a,GPU-b,GPU-c", "GPU-d,GPU-e,GPU-f"]


def test_a_gpu_container_has_the_reports_options_unless_the_site_says_otherwise():
    default = shlex.split(commands("thunder-866", write_site(runtime="docker", gpus_per_node=8)))
    site = write_site(runtime="docker", gpus_per_node=8, ulimits={"memlock": None, "nofile": 4096})
    changed, on_cpu = (shlex.split(commands("thunder-866", site, "--scale", scale)) for scale in ("full", "cpu"))

    assert {"--gpus=all", "--ipc=host", "--ulimit=memlock=-1", "--ulimit=stack=67108864"} <= set(default)
    assert [word for word in changed if "ulimit" in word] == ["--ulimit=stack=67108864", "--ulimit=nofile=4096"]
    assert not {"--gpus=all", "--ipc=host"} & set(on_cpu)


def test_a_rehearsal_has_the_limits_of_a_gpu_container():
    plan = make_plan(RunOptions("thunder-866", None, write_site(runtime="docker")), LAPTOP)
    request = request_for(plan, plan.variants[0], plan.variants[0].launches[0], Path("records"), InImage("any", "key"))

    options = docker_run_options(replace(request, job=replace(request.job, rehearses=True)), "none")

    assert request.gpus_per_node == 0
    assert {"--ipc=host", "--ulimit=memlock=-1", "--ulimit=stack=67108864"} <= set(options)


def test_pyxis_gets_the_image_in_its_own_spelling():
    site = write_site(runtime="pyxis", launcher="slurm")

    script = commands("thunder-866", site, "--nodes", 8, "--image", "registry.example:5000/team/repro:1")

    for line in ("--nodes=8", "--ntasks-per-node=1", "--gres=gpu:8"):
        assert f"\n#SBATCH {line}\n" in script
    assert "\nimage='registry.example:5000#team/repro:1'\n" in script
    assert "\nimage=/shared/case.sqsh\n" in commands("thunder-866", site, "--image", "/shared/case.sqsh")
    assert "`registry` or an `image`" in repro("run", "thunder-866", "--site", site, "--dry-run").stderr


@pytest.mark.parametrize(
    "site",
    [{}, {"runtime": "docker"}, HOSTS, {"launcher": "slurm"}, {"runtime": "docker", "launcher": "slurm"}],
    ids=str,
)
def test_case_text_is_never_code(site):
    case = write_case(title=HOSTILE, env={"NOTE": HOSTILE}, nodes=2)

    printed = commands(case, write_site(**site), "--scale", "cpu")

    assert subprocess.run(["bash", "-n"], input=printed, text=True).returncode == 0
    assert ("pwned" not in printed) if site else (f"NOTE={HOSTILE}" in shlex.split(printed))


def test_a_base_that_is_no_image_never_reaches_a_dockerfile():
    case = write_case(stack={"as_of": "2024-07-29", "packages": ["torch==2.4.0"], "base": "x\nRUN touch pwned"})
    result = repro("image", case)
    assert (result.returncode, "is not an image" in result.stderr) == (2, True)


def test_an_image_that_could_not_be_saved_is_not_built():
    result = repro("image", "thunder-866", "--save", "absent/image.tar")
    assert (result.returncode, "cannot be written" in result.stderr) == (2, True)


def test_with_no_docker_daemon_a_run_is_inconclusive_and_doctor_says_why():
    code, verdict = run("thunder-866", "--site", write_site(runtime="docker"))
    doctor = json.loads(repro("doctor", "--json", PATH="/nonexistent").stdout)

    assert (code, verdict["failures"]["eager"]["kind"]) == (3, "not_run")
    assert "docker" in verdict["failures"]["eager"]["message"].lower()
    assert [name for name, scale in doctor["scales"].items() if scale["available"]] == ["cpu"]
    assert doctor["runtimes"]["docker"] == {"available": False, "detail": "the docker command is not installed"}
    assert doctor["launchers"]["slurm"] == {"available": False, "detail": "Slurm's sbatch is not installed"}


@pytest.mark.parametrize(
    ("keys", "pins", "pinned"),
    [
        ({}, [], False),
        ({}, ["lightning-thunder==0.2.6"], False),
        ({}, ["torch==2.5.0"], True),
        ({"bug": {"violates": ["loss"], "fixed_in": ["torch==2.5.0"]}}, [], True),
        ({"variants": {"old": {}, "new": {"stack": NEWEST}}}, [], True),
        ({"stack": {"as_of": "2024-07-29", "packages": ["torch==2.4.0", "litgpt==0.4.5"]}}, [], True),
    ],
)
def test_a_torch_under_test_is_pinned_in_every_variant(keys, pins, pinned):
    plan = make_plan(RunOptions(str(write_case(**keys)), pins=pins), LAPTOP)
    assert {planned.resolved_stack.pinned_torch for planned in plan.variants} == {pinned}


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"kept": []}, "exact"),
        ({"own_base": True}, "approximate"),
        ({"versions": {"torch": "2.11.0a0+1"}}, "approximate"),
        ({}, "different"),
    ],
)
def test_a_bases_own_torch_is_never_an_exact_match(changes, match):
    plan = make_plan(RunOptions(str(write_case(stack=NEWEST)), site=write_site(runtime="docker")), LAPTOP)
    resolved_stack = plan.variants[0].resolved_stack
    installed = InstalledStack(
        resolved_stack.key, resolved_stack.lock.text, {"torch": "2.5.0a0+1"}, ["torch"], False, [], {}
    )

    plan = plan.with_stack(resolved_stack.as_installed(replace(installed, **changes)))

    assert plan.run_spec().stack_match == match
