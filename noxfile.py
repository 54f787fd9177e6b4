"""Sessions for people and for CI. They all use the locked tools in .venv, which `make setup` installs."""

import os
import shlex
import shutil
from pathlib import Path

import nox

ROOT = Path(__file__).parent
CASES = sorted(path.stem for path in (ROOT / "cases").glob("*.yaml"))
PYTEST = ["pytest", "--numprocesses=2", "--dist=loadgroup"]
NEEDS_MORE_DISK = "further_stack or cluster"

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "workflows", "types", "tests"]


def tool(session: nox.Session, name: str, *arguments: str) -> None:
    """Run a program from .venv. nox may have been started without make, so .venv is first brought up to date."""
    session.run("make", "--quiet", "--no-print-directory", "setup", external=True, log=False, stderr=None)
    # After Ctrl-C, `repro` needs a moment to end its ranks, containers and jobs.
    session.run(f".venv/bin/{name}", *arguments, external=True, stderr=None, interrupt_timeout=120)


def extra(session: nox.Session) -> list[str]:
    """Return the arguments after `--`, or else those that make was given as ARGS."""
    return session.posargs or shlex.split(os.environ.get("ARGS", ""))


def options(*variables: str) -> list[str]:
    """Return those of make's variables that are set, as command line options."""
    return [f"--{name.lower()}={os.environ[name]}" for name in variables if os.environ.get(name)]


def with_case(session: nox.Session, command: str, case: str | None, *variables: str) -> None:
    """Run a command of `repro` on a case, passing on the named variables of make."""
    if not case:
        session.error(f"set CASE to a file or to one of: {', '.join(CASES)}")
    tool(session, "repro", command, case, *options(*variables), *extra(session))


@nox.session
@nox.parametrize("case", CASES, ids=CASES)
def repro(session: nox.Session, case: str) -> None:
    """Run a shipped case."""
    with_case(session, "run", case, "SCALE", "SITE")


@nox.session
def run(session: nox.Session) -> None:
    """Run the case, shipped or a file, that $CASE names. Or else decide the bug report that $REPORT names."""
    if not (report := os.environ.get("REPORT")) or os.environ.get("CASE"):
        with_case(session, "run", os.environ.get("CASE"), "SCALE", "SITE")
    else:
        tool(session, "repro", "triage", report, *options("SCALE", "SITE"), *extra(session))


@nox.session
def cases(session: nox.Session) -> None:
    """Run every shipped case that this machine can decide."""
    tool(session, "repro", "all", *options("SCALE", "SITE"), *extra(session))


@nox.session
@nox.parametrize("case", CASES, ids=CASES)
def image(session: nox.Session, case: str) -> None:
    """Build a shipped case's image."""
    with_case(session, "image", case, "SITE")


@nox.session
def build(session: nox.Session) -> None:
    """Build the image of the case, shipped or a file, that $CASE names."""
    with_case(session, "image", os.environ.get("CASE"), "SITE")


@nox.session
def quick_tests(session: nox.Session) -> None:
    """Run the tests that need no torch, browser or daemon, with fewer rounds of fuzzing."""
    session.env["FUZZ"] = os.environ.get("FUZZ", "60")
    tool(session, *PYTEST, "tests/unit", *extra(session))


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that fit in 15 GB of disk, or those that the arguments choose."""
    tool(session, *PYTEST, *(extra(session) or ["-m", f"not ({NEEDS_MORE_DISK})"]))


@nox.session
def stack_tests(session: nox.Session) -> None:
    """Run the tests on further stacks, and on Docker and Slurm."""
    tool(session, *PYTEST, "-m", NEEDS_MORE_DISK, *extra(session))


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and the layering of packages."""
    tool(session, "ruff", "check")
    tool(session, "ruff", "format", "--check")
    tool(session, "lint-imports")


@nox.session
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows with actionlint, which is installed from conda-forge if it is not on the PATH."""
    prefix = ROOT / ".nox" / "actionlint"
    program = shutil.which("actionlint") or str(prefix / "bin" / "actionlint")
    if not Path(program).exists():
        installer = shutil.which("micromamba") or shutil.which("conda")
        if installer is None:
            session.skip("needs actionlint, micromamba or conda")
        channel = ["--override-channels", "--channel=conda-forge"]
        session.run(
            installer, "create", "--yes", "--quiet", f"--prefix={prefix}", *channel, "actionlint", external=True
        )
    session.run(program, external=True)


@nox.session
def types(session: nox.Session) -> None:
    """Check the source's types."""
    tool(session, "mypy")


@nox.session
def schemas(session: nox.Session) -> None:
    """Write the JSON Schemas of a case and of a verdict."""
    for file, flags in {"cases/case.schema.json": [], "docs/verdict.schema.json": ["--verdict"]}.items():
        schema = session.run(".venv/bin/repro", "schema", *flags, external=True, silent=True, stderr=None)
        (ROOT / file).write_text(str(schema), encoding="utf-8")


@nox.session
def requirements(session: nox.Session) -> None:
    """Lock the tools' own dependencies."""
    options = ["--universal", "--python-version=3.10", "--generate-hashes", "--no-header", "--no-annotate", "--quiet"]
    tool(session, "uv", "pip", "compile", "pyproject.toml", "--group=dev", "-o", "requirements.txt", *options)
    for_images = ["--group=image", "--constraints=requirements.txt", "-o", "docker/tools.txt"]
    tool(session, "uv", "pip", "compile", *for_images, *options)
