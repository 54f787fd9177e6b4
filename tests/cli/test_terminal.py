"""Colour, logs and shell completion."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from repro import __version__
from tests.support import GPU_RUNS, REPRO, repro, write_case

STYLE = re.compile(r"\x1b\[[0-9;]*m")
COMMANDS = [
    ["judge", GPU_RUNS / "no-fusion.tar.gz"],
    ["run", "thunder-866", "--scale", "full"],
    ["all", "thunder-1176", "--scale", "cpu"],
]


def on_a_terminal(arguments, **environment):
    ours, theirs = pty.openpty()
    variables = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"} | environment
    with subprocess.Popen([*REPRO, *arguments], stdout=theirs, stderr=theirs, env=variables), suppress(OSError):
        os.close(theirs)
        printed = b""
        while chunk := os.read(ours, 1 << 16):
            printed += chunk
    os.close(ours)
    return printed.decode()


@pytest.mark.parametrize("arguments", COMMANDS, ids=lambda arguments: arguments[0])
def test_colour_is_for_a_terminal_whose_user_wants_it(arguments):
    logged = repro(*arguments, TERM="xterm")
    assert STYLE.search(on_a_terminal(arguments))
    assert not STYLE.search(on_a_terminal(arguments, NO_COLOR="1"))
    assert logged.stdout and not re.search("[\x1b\r]", logged.stdout + logged.stderr)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("repro rep", ["report"]),
        ("repro run thunder-8", ["thunder-866", "thunder-895"]),
        ("repro validate mi", ["mine.yaml"]),
        ("repro run thunder-866 --scale o", ["one-gpu"]),
        ("repro lock 2026", ["2026-07"]),
        ("repro show thunder-866 --gpu H", ["H100", "H200"]),
        ("repro report run --format j", ["junit"]),
    ],
)
def test_bash_completes_commands_cases_and_choices(line, offers):
    write_case("mine.yaml")
    script = """eval "$(repro --show-completion)"; COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _repro_completion repro; echo "${COMPREPLY[@]}" """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script, "-", line], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.stdout.split() == offers, done.stderr


def test_the_version_is_printed():
    assert repro("--version").stdout == f"thunder-repro {__version__}\n"


@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["validate", "thunder-866"]], ids=lambda arguments: arguments[0]
)
def test_quick_commands_import_nothing_heavy(arguments):
    imported = repro(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr
    assert "repro.cli" in imported
    assert not re.findall(r"\| +(numpy|matplotlib|docker|jinja2|rich\.console)$", imported, re.MULTILINE)
