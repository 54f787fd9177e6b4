"""The commands about where things run."""

import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from repro.cli.arguments import Json, Site

if TYPE_CHECKING:
    from repro.run.plan import Plan


def doctor(site: Site = None, as_json: Json = False) -> None:
    """Say which scales, runtimes and launchers this machine offers, and what is missing for the others."""
    from repro.launch.machine import this_machine
    from repro.launch.site import load_site
    from repro.protocol.io import to_jsonable
    from repro.report.console import ProgressDisplay
    from repro.run.doctor import examine

    with ProgressDisplay():
        found = examine(load_site(site), this_machine())
    lines = []
    for topic, offers in found.items():
        lines.append(topic.capitalize())
        lines += [f"  {'yes' if e.available else 'no ':<3}  {name:<12} {e.detail}" for name, e in offers.items()]
    print(json.dumps(to_jsonable(found), indent=2) if as_json else "\n".join(lines))


def node(number: int) -> None:
    """Be a node's agent. Launchers start this."""
    from repro.launch.agent.serve import serve

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # With nobody listening, it still has ranks to end.
    serve(number)


def print_commands(plan: "Plan", folder: Path, as_json: bool) -> NoReturn:
    """`repro run --dry-run`."""
    from repro.report.console import ProgressDisplay
    from repro.run.requests import dry_run

    with ProgressDisplay() as display:
        launches = list(dry_run(plan, folder, display.say))
    if as_json:
        print(json.dumps([dict(zip(("launch", "commands", "cannot_run"), e, strict=True)) for e in launches], indent=2))
    for name, commands, skip_reason in [] if as_json else launches:
        print(f"# {name}\n{commands}" if commands else f"# {name} cannot run: {' '.join(str(skip_reason).split())}\n")
    raise typer.Exit(3 if any(skip_reason for _, _, skip_reason in launches) else 0)
