"""Bundles: what goes into one, and what happens when one from a stranger is opened."""

import hashlib
import io
import json
import pickle
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from repro.bundle import read
from repro.bundle.write import write_bundle
from repro.cli.options import plan_from
from repro.protocol.io import write_text
from repro.run.options import RunOptions
from repro.utils.errors import BadInput
from tests.support import ROOT, WORKLOAD, gpu_run, repro
from tests.synthetic import make_run

PIN = "litgpt==0.4.11"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))


def plan_of(bundle, **options):
    return plan_from(RunOptions(str(bundle), "cpu", **options))


def contents(bundle):
    with tarfile.open(bundle) as archive:
        return {entry.name.removeprefix("bundle/"): archive.extractfile(entry).read() for entry in archive}


def repack(files, *extra, sums=True):
    """Write an archive as a stranger might make it, by default with checksums that fit, and return its path."""
    if sums:
        lines = [
            f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items() if name != "SHA256SUMS"
        ]
        files = files | {"SHA256SUMS": "".join(lines).encode()}
    with tarfile.open("altered.tar.gz", "w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"bundle/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for entry in extra:
            archive.addfile(entry)
    return Path("altered.tar.gz")


@pytest.fixture
def files():
    return contents(write_bundle(make_run(), None))


@pytest.mark.parametrize("name", ["thunder-1176", "thunderfx-fsdp2-memory"])
def test_a_stored_gpu_run_gives_the_same_verdict_from_its_bundle(name):
    folder = gpu_run(name)

    bundle = repro("bundle", folder).stdout.strip()

    assert bundle == f"{name}.tar.gz"
    from_bundle, from_folder = (repro("judge", path, "--json") for path in (bundle, folder))
    assert (from_bundle.returncode, from_bundle.stdout) == (from_folder.returncode, from_folder.stdout)
    packed = contents(bundle)
    assert {"case.yaml", "run.json", "Dockerfile", "report.txt", "verdict.json"} <= packed.keys()
    assert len(packed["README.txt"].splitlines()) == 3
    subprocess.run(f"tar xzf {bundle} && cd bundle && sha256sum --quiet --check SHA256SUMS", shell=True, check=True)
    assert repro("bundle", folder).returncode == 2


def test_a_bundle_has_no_secret_and_no_home_path():
    folder = make_run(env={"WANDB_API_KEY": "in-the-case", "DATA": "/home/someone/data"})
    secrets = ["in-the-case", "in-the-shell", "hf_" + "a1" * 17, "user:pass", "/home/someone", "/srv/other-home"]
    log = f"in-the-case in-the-shell {secrets[2]} https://user:pass@mirror.example /srv/other-home/x.py\n"
    write_text(folder / "records/first/values/rank-0/output.log", log)
    write_text(folder / "records/first/values/rank-0/memory-snapshot.pickle", log)

    bundle = repro("bundle", folder, MY_TOKEN="in-the-shell", HOME="/srv/other-home").stdout.strip()

    everything = b"".join(contents(bundle).values())
    assert [secret for secret in secrets if secret.encode() in everything] == []
    assert b"REMOVED REMOVED REMOVED https://REMOVED@mirror.example /HOME/x.py" in everything
    assert (folder / "records/first/values/rank-0/output.log").read_text() == log
    assert repro("validate", bundle).returncode == 0


def test_a_secret_that_cannot_be_taken_out_stops_the_bundle():
    folder = make_run()
    with (folder / "case.yaml").open("a") as file:
        file.write('env: {HF_TOKEN: "spelt-\\x6fut"}\n')

    result = repro("bundle", folder)

    assert (result.returncode, "HF_TOKEN" in result.stderr, Path("run.tar.gz").exists()) == (2, True, False)


def test_a_secret_that_is_a_word_of_the_case_stops_the_bundle():
    result = repro("bundle", make_run(), DB_PASSWORD="Llama-3")
    assert (result.returncode, "DB_PASSWORD" in result.stderr) == (2, True)


def test_a_bundle_is_run_again_with_its_own_locks_pins_and_ranks():
    folder = make_run({"pins": [PIN], "nodes": 3, "site": ROOT / "sites/slurm.yaml", "scale": "cpu"})
    lead = "".join((ROOT / "docker/locks/2024-07.txt").read_text().splitlines(keepends=True)[:2])
    entries = "".join(f"{pin} \\\n    --hash=sha256:{'0' * 64}\n" for pin in (PIN, "torch==2.4.0"))
    write_text(folder / "records/first/lock.txt", lock := f"{lead}# With: {PIN}\n{entries}")
    bundle = repro("bundle", folder).stdout.strip()

    plan = plan_of(bundle)

    assert (plan.loaded.name, plan.loaded.ranks, plan.options.pins, plan.site.launcher) == ("case", 6, [PIN], "local")
    assert plan.variants[0].resolved_stack.lock.text == lock
    assert plan_of(bundle, nodes=1).loaded.ranks == 2


def test_every_shipped_lock_may_travel_but_none_with_an_option(files):
    for lock in ROOT.glob("docker/locks/*.txt"):
        assert plan_of(repack(files | {"records/first/lock.txt": lock.read_bytes()})).options.locks
    with pytest.raises(BadInput, match="neither a version nor a hash"):
        plan_of(repack(files | {"records/first/lock.txt": b"--index-url=https://mirror.example\n"}))


def entry(name, kind=tarfile.REGTYPE, target=""):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, target
    return made


@pytest.mark.parametrize(
    "extra",
    [
        entry("bundle/../escaped"),
        entry("../escaped"),
        entry("/escaped"),
        entry("bundle/run.json"),
        entry("bundle/link", tarfile.SYMTYPE, ".."),
        entry("bundle/link", tarfile.LNKTYPE, "bundle/run.json"),
        entry("bundle/pipe", tarfile.FIFOTYPE),
    ],
    ids=lambda entry: f"{entry.name}-{entry.type.decode()}",
)
def test_judging_writes_nothing_outside_and_leaves_nothing(files, extra, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()

    result = repro("judge", repack(files, extra), TMPDIR=str(scratch))

    assert (result.returncode, "is not one plain file" in result.stderr) == (2, True)
    assert (list(scratch.iterdir()), list(tmp_path.rglob("escaped"))) == ([], [])


def test_an_altered_or_cut_bundle_is_refused(files):
    steps = "records/second/values/rank-0/main/steps.jsonl"
    for altered, message in [
        (files | {steps: files[steps].replace(b"9", b"5")}, "does not match"),
        ({name: data for name, data in files.items() if name != steps}, "is missing"),
        (files | {"records/extra.json": b""}, "is not in"),
    ]:
        result = repro("judge", repack(altered, sums=False))
        assert (result.returncode, message in result.stderr) == (2, True)
    Path("cut.tar.gz").write_bytes(Path("run.tar.gz").read_bytes()[:2000])
    assert [repro("judge", path).returncode for path in ("cut.tar.gz", "run/case.yaml")] == [2, 2]


def test_a_bundle_that_unpacks_to_too_much_is_refused(files, monkeypatch):
    monkeypatch.setattr(read, "MAX_BYTES", 10**6)
    with pytest.raises(BadInput, match="too large"):
        read.judge_folder_or_bundle(repack(files | {"records/zeros.log": bytes(10**6)}))


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("pwned").resolve(),)


def test_judging_runs_no_code_and_trusts_neither_the_verdict_nor_the_rerun_line(files):
    array, run = io.BytesIO(), json.loads(files["run.json"])
    np.savez(array, values=np.array([Payload()], dtype=object))
    run["description"]["rerun"] = "list; touch pwned"
    run["options"] = {"case": "; touch pwned", "site": "pwned"}
    planted = {
        "records/second/values/rank-0/main/end.npz": array.getvalue(),
        "records/second/values/rank-0/memory-snapshot.pickle": pickle.dumps(Payload()),
        "sitecustomize.py": b"open('pwned', 'w')",
        "verdict.json": b'{"status": "not_reproduced"}',
        "run.json": json.dumps(run).encode(),
    }

    printed = repro("judge", repack(files | planted)).stdout

    assert "\nINCONCLUSIVE" in printed
    assert "is damaged" in " ".join(printed.split())
    assert printed.endswith("repro run altered.tar.gz --scale cpu\n")
    assert not Path("pwned").exists()


def test_names_in_a_run_cannot_lead_out_of_its_folder(files):
    run = json.loads(files["run.json"])
    run["question"]["units"][0]["variant"] = "../../run/records/first"

    result = repro("judge", repack(files | {"run.json": json.dumps(run).encode()}))

    assert (result.returncode, result.stderr.startswith("altered.tar.gz/run.json is damaged")) == (2, True)


def test_a_workload_travels_in_the_bundle_and_no_other_file_is_read():
    Path("bug.py").write_text(WORKLOAD)
    run = make_run(model=None, workload=str(Path("bug.py").resolve()), flags={"max_iters": 3}, gpus_per_node=1)
    write_text(run / "case.files" / "bug.py", WORKLOAD + "TOKEN = 'in-the-shell'")
    assert repro("bundle", run, HF_TOKEN="in-the-shell").returncode == 0

    assert plan_of("run.tar.gz").loaded.files == {"bug.py": WORKLOAD + "TOKEN = 'REMOVED'"}
    repack({name: data for name, data in contents("run.tar.gz").items() if not name.startswith("case.files")})
    with pytest.raises(BadInput, match=r"bug\.py cannot be read"):
        plan_of("altered.tar.gz")


def with_run_file(files, change):
    run = json.loads(files["run.json"])
    change(run)
    return repack(files | {"run.json": json.dumps(run).encode()})


def test_a_bundle_is_run_with_its_stored_options_and_never_its_rerun_line_site_or_images(files):
    def change(run):
        run["description"]["rerun"] = "run case.yaml --nodes 5"
        run["options"] = {"case": "x", "nodes": 3, "gpu": "H200", "scale": "full", "site": "absent.yaml"}
        run["options"] |= {"image": "theirs", "inside": "theirs", "source": "absent.yaml", "jobs": 9}

    options = plan_of(with_run_file(files, change)).options

    assert replace(options, source=None) == RunOptions("altered.tar.gz", "cpu", nodes=3, gpu="H200")
    assert options.source.is_relative_to(Path("cache").resolve())


@pytest.mark.parametrize(
    ("options", "rerun", "words"),
    [
        ({"case": "x", "nodes": 4097}, "run x", "4097 is not a valid count"),
        ({"case": "x", "ranks_per_node": 0}, "run x", "0 is not a valid count"),
        ({"case": "x", "nodes": "many"}, "run x", "is damaged"),
        ({"case": "x", "pins": ["./checkout"]}, "run x", "--pin"),
        ({"case": "x", "cells": ["absent"]}, "run x", "unknown cell"),
        (None, "run x --nodes 4097", "4097 is not a valid count"),
        (None, "run x --nodes many", "cannot be run again"),
        (None, "run 'x", "cannot be run again"),
        (None, "run x --pin ./checkout", "--pin"),
    ],
)
def test_a_senders_bad_options_are_refused(files, options, rerun, words):
    def change(run):
        run["options"], run["description"]["rerun"] = options, rerun

    with pytest.raises(BadInput, match=words):
        plan_of(with_run_file(files, change))


def test_the_stored_options_of_a_bundle_have_no_secret_and_no_home_path():
    folder = make_run()
    run = json.loads((folder / "run.json").read_text())
    run["options"] = {"case": "/home/someone/case.yaml", "site": "in-the-shell.yaml"}
    write_text(folder / "run.json", json.dumps(run))

    bundle = repro("bundle", folder, MY_TOKEN="in-the-shell").stdout.strip()

    assert json.loads(contents(bundle)["run.json"])["options"] == {"case": "/HOME/case.yaml", "site": "REMOVED.yaml"}
