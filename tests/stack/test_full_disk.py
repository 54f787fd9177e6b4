"""What happens when the disk fills up, on a small file system that each test mounts."""

import subprocess
from pathlib import Path

import pytest

from tests.support import WORKLOAD, finding, need, repro, run, write_case, write_workload_case

pytestmark = pytest.mark.stack
FILL = """
def change(hidden):
    if os.environ["RANK"] == "1":
        os.system("cat /dev/zero >" + os.environ["FILL"])
        os._exit(1)
    return hidden
"""


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "small").mkdir()
    need(
        not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder]).returncode, "mounting needs root"
    )
    yield folder
    subprocess.run(["umount", folder], check=True)


def filling_case(file):
    """Write a case in which a rank fills the disk and dies with no exit record. Its bug claims only a crash."""
    keys = {"variants": {"only": {}}, "invariants": [], "flags": {"distributed_mode": "ddp", "max_iters": 3}}
    return write_workload_case(WORKLOAD + FILL, **keys, env={"FILL": str(file)}, bug={"violates": ["completes"]})


def test_an_install_that_does_not_fit_says_so_and_frees_the_space(small_disk):
    code, verdict = run(write_case(), REPRO_CACHE_DIR=str(small_disk))

    assert (code, "the disk is full" in finding(verdict, "first", "completes")["summary"]) == (3, True)
    assert [path for path in (small_disk / "venvs").iterdir() if path.is_dir()] == []


def test_a_run_folder_that_fills_up_is_named_and_can_still_be_judged(small_disk):
    result = repro("run", filling_case(small_disk / "filler"), "--out", small_disk / "out")

    assert (result.returncode, "the disk is full" in result.stderr, "Traceback" in result.stderr) == (3, True, False)
    assert "prune" not in result.stderr, "the cache is on another disk"
    (small_disk / "filler").unlink()
    assert repro("judge", small_disk / "out").returncode == 3


def test_ranks_that_die_on_a_full_disk_are_not_taken_for_the_bug(small_disk):
    code, verdict = run(filling_case("filler"), TMPDIR=str(small_disk))

    assert (code, "was full" in finding(verdict, "only", "completes")["summary"]) == (3, True)
    assert list(small_disk.iterdir()) == []


def test_a_library_that_cannot_be_loaded_from_a_noexec_folder_is_not_the_bug(small_disk):
    subprocess.run(["mount", "-o", "remount,noexec", small_disk], check=True)
    source = "import _ctypes, ctypes, shutil, sys\nctypes.CDLL(shutil.copy(_ctypes.__file__, sys.argv[1]))"
    Path("load.py").write_text(source)
    script = {"file": "load.py", "args": [str(small_disk)]}
    keys = {"model": None, "flags": None, "gpus_per_node": 1, "variants": {"only": {}}, "invariants": []}

    code, verdict = run(write_case(script=script, bug={"violates": ["completes"]}, **keys))

    assert (code, verdict["failures"]["only"]["kind"]) == (3, "unsupported")
