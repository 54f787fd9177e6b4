"""Sessions for people and for CI. They all use the locked tools in .venv, which `make setup` installs."""

import os
import shlex
from pathlib import Path

import nox

ROOT = Path(__file__).parent
CASES = sorted(path.stem for path in (ROOT / "cases").glob("*.yaml"))

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests"]


def tool(session: nox.Session, name: str, *arguments: str) -> None:
    session.run("make", "--quiet", "--no-print-directory", "setup", external=True, log=False, stderr=None)
    # After Ctrl-C, `repro` needs a moment to end its ranks.
    session.run(f".venv/bin/{name}", *arguments, external=True, stderr=None, interrupt_timeout=60)


def extra(session: nox.Session) -> list[str]:
    """Arguments after `--`, or else those that make was given as ARGS."""
    return session.posargs or shlex.split(os.environ.get("ARGS", ""))


def run_case(session: nox.Session, case: str) -> None:
    options = [f"--{name.lower()}={os.environ[name]}" for name in ("SCALE", "SITE") if os.environ.get(name)]
    tool(session, "repro", "run", case, *options, *extra(session))


@nox.session
@nox.parametrize("case", CASES, ids=CASES)
def repro(session: nox.Session, case: str) -> None:
    """Run a shipped case."""
    run_case(session, case)


@nox.session
def run(session: nox.Session) -> None:
    """Run the case, shipped or a file, that $CASE names."""
    if not os.environ.get("CASE"):
        session.error(f"set CASE to a file or to one of: {', '.join(CASES)}")
    run_case(session, os.environ["CASE"])


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests."""
    tool(session, "pytest", "--numprocesses=2", "--dist=worksteal", *extra(session))


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and the layering of packages."""
    tool(session, "ruff", "check")
    tool(session, "ruff", "format", "--check")
    tool(session, "lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source's types."""
    tool(session, "mypy")


@nox.session
def requirements(session: nox.Session) -> None:
    """Lock the tools' own dependencies."""
    options = ["--universal", "--python-version=3.10", "--generate-hashes", "--no-header", "--no-annotate", "--quiet"]
    tool(session, "uv", "pip", "compile", "pyproject.toml", "--group=dev", "-o", "requirements.txt", *options)
