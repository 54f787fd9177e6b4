"""A new launcher takes one file and one row. tests/stack/test_new_launcher.py runs ranks with the same one."""

import json
import shlex
from pathlib import Path

import pytest

from tests import toy_launcher
from tests.support import extended_copy, repro, write_case, write_site


@pytest.fixture
def with_toy():
    """Return the environment variables that select a copy of the package with the toy launcher."""
    source = Path(toy_launcher.__file__).read_text()
    return extended_copy({"launch/launchers/toy.py": source}, "launchers", toy_launcher.ROW)


def test_a_site_file_may_name_it(with_toy):
    arguments = ["show", write_case(nodes=2), "--site", write_site(launcher="toy"), "--json"]

    without, extended = repro(*arguments), repro(*arguments, **with_toy)

    assert (without.returncode, "site.yaml:1: launcher: 'toy' is not valid" in without.stderr) == (2, True)
    assert json.loads(extended.stdout)["launcher"] == "toy"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"runtime": "docker"}, "site.yaml:1: the launcher toy needs `runtime: venv` or `runtime: current`"),
        ({"options": {"srun": ["--mem=0"]}}, "site.yaml:2: `options.srun` needs `launcher: slurm`"),
    ],
)
def test_its_row_decides_what_else_the_site_may_say(with_toy, keys, message):
    result = repro("doctor", "--site", write_site(launcher="toy", **keys), **with_toy)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_doctor_lists_it(with_toy):
    launchers = json.loads(repro("doctor", "--json", PATH="/nonexistent", **with_toy).stdout)["launchers"]
    assert launchers["toy"] == {"available": True, "detail": "starts a process for each node"}


def test_a_dry_run_prints_its_commands(with_toy):
    site = write_site(launcher="toy", gpus_per_node=0)

    result = repro("run", write_case(nodes=2), "--site", site, "--dry-run", "--json", **with_toy)

    assert result.returncode == 0, result.stderr
    commands = [shlex.split(line) for line in json.loads(result.stdout)[0]["commands"].splitlines()]
    assert commands == [toy_launcher.agent_command(0), toy_launcher.agent_command(1)]
