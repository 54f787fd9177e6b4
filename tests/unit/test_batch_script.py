"""Runs the batch script with stand-ins for srun, enroot, Docker and the driver, and looks at what they were given."""

import os
import subprocess
from pathlib import Path

import pytest

from repro.launch.batch_script import AGENT_INPUT, batch_script
from tests.stand_ins import put_on_path, slurm_request

DIGEST = "sha256:" + "ab" * 32
BUILT = "registry.example/repro:0123456789abcdef"
LIST_ARGUMENTS = 'printf "%s\\n" "$@" "NVIDIA_VISIBLE_DEVICES=$NVIDIA_VISIBLE_DEVICES" >srun.txt'
RUN_TASK = 'while [ "$1" != bash ]; do shift; done; exec "$@" >node-0.stream 2>node-0.log'


def run_script(request, **variables):
    Path(AGENT_INPUT).touch()
    environment = os.environ | {"SLURM_JOB_ID": "7", "SLURM_NODEID": "0"} | variables
    subprocess.run(["bash", "-c", batch_script(request)], env=environment, check=True, timeout=60)


def srun_arguments(request):
    run_script(request, NVIDIA_VISIBLE_DEVICES="")
    return Path("srun.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("image", "spelling"),
    [
        ("registry.example:5000/team/repro:1", "registry.example:5000#team/repro:1"),
        (f"registry.example/repro@{DIGEST}", f"registry.example#repro:{DIGEST}"),
        (f"registry.example:5000/repro:1@{DIGEST}", f"registry.example:5000#repro:{DIGEST}"),
        (f"team/repro@{DIGEST}", f"team/repro:{DIGEST}"),
        ("/shared/a b@$(c).sqsh", "/shared/a b@$(c).sqsh"),
    ],
)
def test_pyxis_gets_the_image_as_any_enroot_reads_it(monkeypatch, image, spelling):
    put_on_path(monkeypatch, srun=LIST_ARGUMENTS)
    assert f"--container-image={spelling}" in srun_arguments(slurm_request(image, runtime="pyxis"))


@pytest.mark.parametrize(("gpus", "devices"), [(0, "void"), (8, "")])
def test_pyxis_asks_for_no_gpu_driver_unless_the_job_has_gpus(monkeypatch, gpus, devices):
    put_on_path(monkeypatch, srun=LIST_ARGUMENTS)
    assert srun_arguments(slurm_request(runtime="pyxis", gpus_per_node=gpus))[-1] == f"NVIDIA_VISIBLE_DEVICES={devices}"


def test_pyxis_makes_a_writable_container_and_the_sites_options_come_last(monkeypatch):
    put_on_path(monkeypatch, srun=LIST_ARGUMENTS)

    arguments = srun_arguments(slurm_request(runtime="pyxis", options={"srun": ["--comment=a $b"]}))

    assert arguments.index("--container-writable") < arguments.index("--comment=a $b")


def test_an_image_is_imported_once_for_all_launches(monkeypatch):
    put_on_path(monkeypatch, srun=LIST_ARGUMENTS, enroot='echo "$4" >>imports.txt; echo image >"$3"')
    request = slurm_request(BUILT, runtime="pyxis", squashfs_folder=f"{Path.cwd()}/our images")

    first, second = srun_arguments(request), srun_arguments(request)

    (file,) = Path("our images").iterdir()
    assert f"--container-image={file.resolve()}" in set(first) & set(second)
    assert Path("imports.txt").read_text() == "docker://registry.example#repro:0123456789abcdef\n"


@pytest.mark.parametrize(("image", "code"), [(BUILT, 1), ("registry.example/repro:latest", 0)])
def test_neither_a_failed_import_nor_a_tag_that_may_move_is_kept(monkeypatch, image, code):
    put_on_path(monkeypatch, srun=LIST_ARGUMENTS, enroot=f'echo part >"$3"; exit {code}')

    arguments = srun_arguments(slurm_request(image, runtime="pyxis", squashfs_folder=f"{Path.cwd()}/images"))

    assert f"--container-image={image.replace('/', '#')}" in arguments
    assert list(Path().glob("images/*")) == []


@pytest.mark.parametrize(
    ("driver", "devices"),
    [('[ "$1" = --id=0,1 ] && printf "GPU-c\\nGPU-a\\n"', "GPU-c,GPU-a"), ("echo no driver; exit 9", "4,5")],
)
def test_docker_gets_the_jobs_gpus_by_uuid_where_the_driver_answers(monkeypatch, driver, devices):
    docker = '[ "$1" != run ] || printf "%s\\n" "$@" >docker.txt'
    put_on_path(monkeypatch, srun=RUN_TASK, docker=docker, nvidia_smi=driver)

    run_script(slurm_request(runtime="docker"), CUDA_VISIBLE_DEVICES="0,1", SLURM_STEP_GPUS="4,5")

    assert f'--gpus="device={devices}"' in Path("docker.txt").read_text().splitlines()


def test_a_nodes_output_is_flushed_while_its_agent_runs(monkeypatch):
    agent = '[ "$1" != run ] || until grep -qs node-0.stream synced.txt; do sleep 0.05; done'
    put_on_path(
        monkeypatch, srun=RUN_TASK, docker=f"timeout 20 sh -c '{agent}' sh \"$1\"", sync='readlink "$2" >>synced.txt'
    )

    run_script(slurm_request(runtime="docker", gpus_per_node=0))

    assert '"code": 0' in Path("node-0.stream").read_text()
    assert "node-0.log" in Path("synced.txt").read_text()
