"""Building and moving images. Most stacks here are a few small wheels, since only the build is in question."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
import requests.certs

from repro.container import docker_client
from repro.container.docker_client import DockerDaemon
from repro.stack.lock import header
from repro.stack.spec import StackSpec
from repro.stack.uv import _pip_index
from tests.cluster import BASE, MARKS
from tests.support import REPRO, ROOT, repro, run, wait_for, write_case, write_site

pytestmark = MARKS
NGC_TORCH = "2.4.0a0+3bcc3cddb5.nv24.7"
NGC_TRAITS = r"""
RUN mkdir -p /etc/pip && echo 'lightning-thunder==0.2.0.dev20240721' > /etc/pip/constraint.txt \
 && echo 'echo == PyTorch ==' > /banner && printf '#!/bin/sh\n. /banner\nexec "$@"\n' > /entry && chmod +x /entry
ENV PIP_CONSTRAINT=/etc/pip/constraint.txt BASH_ENV=/banner TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1
ENTRYPOINT ["/entry"]
"""
SITE_PACKAGES = "$(python3 -c 'import site; print(site.getsitepackages()[0])')"


def small_case(monkeypatch, packages, **keys):
    """A case whose stack is locked to wheels made here. `packages` maps a name to its module."""
    Path("wheels").mkdir(exist_ok=True)
    monkeypatch.setenv("UV_FIND_LINKS", str(Path("wheels").resolve()))
    spec = {"as_of": "2024-07-29", "packages": [f"{name}==99" for name in packages]}
    lock = header(StackSpec.model_validate(spec))
    for name, module in packages.items():
        stem = f"{name.replace('-', '_')}-99"
        with zipfile.ZipFile(wheel := Path(f"wheels/{stem}-py3-none-any.whl"), "w") as archive:
            for file, text in {
                f"{module}/__init__.py": "print('from the lock')\ndef main(): pass",
                f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 99\n",
                f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                f"{stem}.dist-info/entry_points.txt": f"[console_scripts]\n{name}-tool = {module}:main\n",
                f"{stem}.dist-info/RECORD": "",
            }.items():
                archive.writestr(zipfile.ZipInfo(file), text)
        lock += f"{name}==99 \\\n    --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}\n"
    Path("case.lock.txt").write_text(lock)
    return write_case(**{"stack": spec} | keys)


def build(case, *arguments, base=BASE, **environment):
    return repro("image", case, "--site", write_site(base_image=base), *arguments, **environment)


def layers(dockerd, image):
    return json.loads(dockerd("inspect", "--format={{json .RootFS.Layers}}", image.strip()))


@pytest.fixture
def hollow_ngc(dockerd):
    """A base with the traits of an NGC image, whose torch is an empty package."""
    metadata = f"Metadata-Version: 2.1\\nName: torch\\nVersion: {NGC_TORCH}\\n"
    return dockerd.derive(
        "test/hollow-ngc:1",
        f"""FROM {BASE}
RUN mkdir -p /site/torch/lib /site/torch-2.4.0a0.dist-info {SITE_PACKAGES} && echo /site > {SITE_PACKAGES}/site.pth \\
 && echo 'print("from the base")' > /site/torch/__init__.py \\
 && printf '{metadata}' > /site/torch-2.4.0a0.dist-info/METADATA
ENV LD_LIBRARY_PATH=/site/torch/lib:/usr/local/cuda/lib64
{NGC_TRAITS}""",
    )


def test_editing_a_case_rebuilds_only_the_last_layer(dockerd, monkeypatch):
    packages = {"lightning-thunder": "thunder"}
    site, case = write_site(base_image=BASE).resolve(), small_case(monkeypatch, packages).resolve()
    first = subprocess.check_output(["make", "-sC", ROOT, "image", f"CASE={case}", f"SITE={site}", "ARGS="], text=True)
    again = build(case)
    edited = build(small_case(monkeypatch, packages, title='RUN $(false) "\nFROM scratch'))

    assert (again.stdout, again.stderr) == (first, "")
    assert edited.stdout != first
    assert edited.stderr == "", "no stage before the last has anything to say"
    before, after = layers(dockerd, first), layers(dockerd, edited.stdout)
    assert (before[:-1], before[-1] == after[-1]) == (after[:-1], False)
    assert dockerd("run", "--rm", first.strip(), "lightning-thunder-tool") == "from the lock"


def test_an_image_that_was_built_under_a_private_umask_works_for_any_user(dockerd, monkeypatch):
    case, site = small_case(monkeypatch, {"private": "private"}), write_site(base_image=BASE)

    image = subprocess.check_output([*REPRO, "image", case, "--site", site], text=True, umask=0o077).strip()

    assert dockerd("run", "--rm", "--user=1234", image, "private-tool") == "from the lock"
    assert dockerd("run", "--rm", image, "find", "/opt/repro", "!", "-perm", "-o+r") == ""


def test_a_saved_image_has_no_secret_and_no_path_of_this_machine(dockerd, second_dockerd, pulled_into, monkeypatch):
    env = {"HF_TOKEN": "in-the-case", "DATA": f"{Path.home()}/my-data"}
    case = small_case(monkeypatch, {"lightning-thunder": "thunder"}, env=env)

    result = build(case, "--save", "image.tar", HF_TOKEN="in-the-shell")

    with tarfile.open("image.tar") as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        ours = b"".join(archive.extractfile(name).read() for name in [manifest["Config"], *manifest["Layers"][1:]])
    assert b"HF_TOKEN: REMOVED" in ours
    private = ["in-the-case", "in-the-shell", env["DATA"], f"{ROOT}/", str(Path.cwd()), f"{Path.home()}/.cache"]
    assert [text for text in private if text.encode() in ours] == []
    assert build(case, "--save", "image.tar").returncode == 2

    tag = result.stdout.strip()
    docker_client.copy(DockerDaemon(dockerd.address), tag, DockerDaemon(second_dockerd.address), print)
    assert layers(second_dockerd, tag) == layers(dockerd, tag)
    second_dockerd("rmi", tag)
    assert tag in second_dockerd("load", "--input=image.tar")


def test_ctrl_c_ends_a_build_and_leaves_no_container(dockerd, monkeypatch):
    stall = "import sys, time; sys.orig_argv[-1].endswith('finish.py') and time.sleep(3600)"
    base = dockerd.derive(
        "test/slow:1", f'FROM {BASE}\nRUN mkdir -p {SITE_PACKAGES} && echo "{stall}" > {SITE_PACKAGES}/s.pth'
    )
    case = small_case(monkeypatch, {"lightning-thunder": "thunder"})
    host = subprocess.Popen([*REPRO, "image", case, "--site", write_site(base_image=base)])
    wait_for(lambda: "finish.py" in dockerd("ps", "--no-trunc") or host.poll() is not None)

    host.send_signal(signal.SIGINT)

    assert host.wait() == 130
    wait_for(lambda: not dockerd.leftovers(), 60)


def test_the_build_fails_if_the_bases_torch_is_swapped(dockerd, hollow_ngc, monkeypatch):
    kept = build(small_case(monkeypatch, {"lightning-thunder": "thunder", "torch": "torch"}), base=hollow_ngc)
    swapped = build(small_case(monkeypatch, {"lightning-thunder": "thunder", "bundler": "torch"}), base=hollow_ngc)

    assert dockerd("run", "--rm", kept.stdout.strip(), "python", "-c", "import torch") == "from the base"
    assert (swapped.returncode, swapped.stdout) == (3, "")
    assert "the base's torch was swapped" in swapped.stderr


def test_a_torch_under_test_replaces_the_bases_and_its_libraries(dockerd, hollow_ngc, monkeypatch):
    bug = {"violates": ["loss"], "fixed_in": ["torch==100"]}
    case = small_case(monkeypatch, {"lightning-thunder": "thunder", "torch": "torch"}, bug=bug)

    image = build(case, base=hollow_ngc).stdout.strip()

    assert dockerd("run", "--rm", image, "python", "-c", "import torch") == "from the lock"
    stack = json.loads(dockerd("run", "--rm", image, "cat", "/opt/repro/first-stack/stack.json"))
    assert (stack["kept"], stack["environment"]) == ([], {"LD_LIBRARY_PATH": "/usr/local/cuda/lib64"})


@pytest.fixture
def ngc_stand_in(dockerd, pushed):
    """A base with a real torch under NVIDIA's kind of version, and the Thunder of July 2024 beside it."""
    others = "! -name 'torch' ! -name 'torch-*' ! -name 'torchgen' ! -name 'functorch' ! -name 'nvidia*'"
    others += " ! -name 'triton*' ! -name 'numpy*' ! -name 'thunder' ! -name 'lightning_thunder*'"
    return dockerd.derive(
        "test/ngc:24.07-py3",
        f"""FROM {pushed["tag"]}
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN cd -P /opt/repro/first-stack/lib/*/site-packages && mkdir -p {SITE_PACKAGES} && pwd > {SITE_PACKAGES}/ngc.pth \\
 && find . -mindepth 1 -maxdepth 1 {others} -exec rm -r {{}} + \\
 && sed -i "s/^__version__ = .*/__version__ = '{NGC_TORCH}'/" torch/version.py \\
 && sed -i 's/^Version: .*/Version: {NGC_TORCH}/' torch-*/METADATA \\
 && rm /opt/repro/stacks/*/stack.json && find /opt/repro -mindepth 1 -maxdepth 1 ! -name stacks -exec rm -r {{}} +
{NGC_TRAITS}""",
    )


def september_case():
    variants = {"eager": {}, "thunder": {"flags": {"compile": "thunder"}}}
    return write_case(stack="2024-09", variants=variants, invariants=["weights", "loss"])


def test_on_a_stand_in_for_ngc_torch_stays_and_thunder_is_replaced(dockerd, ngc_stand_in):
    image = build(september_case(), base=ngc_stand_in).stdout.strip()

    verdict = json.loads(dockerd("run", "--rm", "--network=none", f"--volume={Path.cwd()}:/work", image, "--json"))

    assert_ran_september_on_the_bases_torch(verdict)


def test_plain_docker_build_makes_an_image_of_a_shipped_stack_that_runs_a_case(dockerd, ngc_stand_in):
    """The build downloads from this machine's package index, so the base is given this machine's certificates."""
    Path("base").mkdir()
    shutil.copy(os.environ.get("SSL_CERT_FILE") or requests.certs.where(), "base/ca.pem")
    Path("base/Dockerfile").write_text(
        f"FROM {ngc_stand_in}\nCOPY ca.pem /\nENV SSL_CERT_FILE=/ca.pem PIP_CERT=/ca.pem"
    )
    dockerd("build", "--tag=test/ngc:trusting", "base")
    image, arguments = "thunder-repro/2024-09:by-hand", ["REPRO_STACK=2024-09", "BASE=test/ngc:trusting"]
    if index := os.environ.get("UV_DEFAULT_INDEX") or _pip_index():
        arguments.append(f"PIP_INDEX_URL={index}")
    options = ["--network=host", f"--tag={image}", *(f"--build-arg={argument}" for argument in arguments)]

    dockerd("build", "--file=docker/Dockerfile", *options, ".", cwd=ROOT)

    docker_run = ["run", "--rm", "--network=none", f"--volume={Path.cwd()}:/work", image]
    verdict = json.loads(dockerd(*docker_run, "repro", "run", september_case(), "--json"))
    assert_ran_september_on_the_bases_torch(verdict)
    assert image in json.dumps(verdict["images"])
    assert "thunder-866" in dockerd(*docker_run, "repro", "list")
    assert {".git", ".venv", "tests"}.isdisjoint(dockerd(*docker_run, "ls", "-A", "/opt/repro").split())


def assert_ran_september_on_the_bases_torch(verdict):
    assert (verdict["status"], verdict["stack_match"]) == ("not_reproduced", "approximate")
    (folder,) = Path("runs").iterdir()
    ran = json.loads((folder / "records/thunder/values/rank-0/environment.json").read_text())
    versions = [ran["packages"][name] for name in ("torch", "lightning-thunder", "litgpt")]
    assert versions == [NGC_TORCH, "0.2.0.dev20240915", "0.4.11"]
    assert ran["variables"]["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "1"
    assert "torch is the base image's own, not the lock's 2.4.0" in " ".join(
        (folder / "report.txt").read_text().split()
    )


def test_an_image_of_another_stack_is_refused(dockerd, pushed):
    code, verdict = run(write_case(stack="2024-09"), "--image", pushed["tag"])

    assert (code, verdict["status"]) == (3, "inconclusive")
    assert "built for another stack" in verdict["failures"]["first"]["message"]


def test_lock_pins_the_base_where_the_registry_answers_and_the_build_pulls_it(dockerd, registry):
    base = f"{registry}/base:1"
    stack = {"as_of": "2024-07-29", "packages": ["six==1.16.0"], "base": base}
    case = write_case(stack=stack)
    before = case.read_text()

    unanswered = repro("lock", case)
    assert (unanswered.returncode, case.read_text()) == (0, before)
    assert "keeps its bare tag" in unanswered.stderr

    dockerd("tag", BASE, base)
    digest = dockerd("push", base).split("digest: ")[1].split()[0]
    dockerd("rmi", base)
    assert str(case) in repro("lock", case).stdout.split()
    assert case.read_text() == before.replace(base, f"{base}@{digest}")
    assert json.loads(repro("image", case, "--json").stdout)["base"] == f"{base}@{digest}"
