"""The command `doctor`, which says what this machine offers, and checks the nodes of a site with a short job."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from repro.cli.options import JsonFlag, case_names, json_text, progress_display, with_run_options
from repro.run.options import RunOptions
from repro.utils.errors import BadInput
from repro.utils.text import listing, printable

if TYPE_CHECKING:
    from repro.run.doctor import Availability
    from repro.run.site_job import SiteReport

_WIDTH, _INDENT = 110, 30

_CaseOption = Annotated[
    str | None,
    typer.Option(
        "--case",
        metavar="CASE",
        help="Check with this case's stack and image.",
        autocompletion=case_names,
    ),
]
_NoJob = Annotated[bool, typer.Option("--no-job", help="Only list what the site offers.")]
_Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the job's logs in this new folder.")]


@with_run_options("site", "rehearse", "nodes", "ranks_per_node", "image")
def doctor(
    options: RunOptions, case: _CaseOption = None, no_job: _NoJob = False, out: _Out = None, as_json: JsonFlag = False
) -> None:
    """Say which scales, runtimes and launchers this machine offers. With --site, check that site's nodes too."""
    from repro.bundle.read import apply_bundle
    from repro.launch.machine import this_machine
    from repro.launch.site import load_site
    from repro.run.doctor import examine, why_no_job
    from repro.run.site_job import SiteReport, probe_site

    runs_job = options.site is not None and not no_job
    asks_for_job = any([options.rehearse, options.nodes, options.ranks_per_node, options.image, case, out])
    if asks_for_job and not runs_job:
        raise BadInput("these options are for the job that checks a site: give --site, and leave out --no-job")
    site, machine, report = load_site(options.site), this_machine(), None
    with progress_display() as display:
        topics = examine(site, machine)
        if runs_job and (reason := why_no_job(site)):
            report = SiteReport(False, f"no job was run, since {reason}")
        elif runs_job:
            with_case = apply_bundle(replace(options, case=case)) if case else options
            # A bundle's numbers of nodes and ranks are those of its case, and not those of this check.
            with_case = replace(with_case, nodes=options.nodes, ranks_per_node=options.ranks_per_node)
            report = probe_site(with_case, machine, out, display.say)
    if as_json:
        print(json_text(topics | ({"site": report} if report else {})))
    else:
        print(*_offer_lines(topics), *(_site_lines(report) if report else ()), sep="\n")
    # A site that this machine cannot use at all is only listed, with exit code 0, as programs have come to rely on.
    if report and not report.ok and (report.findings or asks_for_job):
        raise typer.Exit(3)


def _offer_lines(topics: dict[str, dict[str, "Availability"]]) -> Iterator[str]:
    for topic, rows in topics.items():
        yield topic.capitalize()
        yield from (f"  {'yes' if row.available else 'no':<3}  {name:<12} {row.detail}" for name, row in rows.items())


def _site_lines(report: "SiteReport") -> Iterator[str]:
    """Yield a row for each check. Nodes with the same result share one, which names them unless all is well."""
    yield "Site"
    alike: dict[tuple[str, str, str, str | None], list[str]] = {}
    for finding in report.findings:
        alike.setdefault((finding.check, finding.result, finding.detail, finding.remedy), []).append(finding.node)
    for (check, result, detail, remedy), nodes in alike.items():
        is_everywhere = len(nodes) == sum(finding.check == check for finding in report.findings)
        named = "" if is_everywhere and not remedy else f"{listing(nodes)}: "
        yield _wrapped(f"  {result.upper() if result == 'failed' else result:<13}{check}", named + detail)
        if remedy:
            yield _wrapped("", f"Remedy: {remedy}")
    logs = f"; the logs are in {report.folder}" if report.folder else ""
    yield printable(f"{report.summary[0].upper()}{report.summary[1:]}{logs}")


def _wrapped(lead: str, text: str) -> str:
    lines = textwrap.wrap(printable(text), _WIDTH - _INDENT, break_long_words=False, break_on_hyphens=False)
    return lead.ljust(_INDENT) + "\n".ljust(_INDENT + 1).join(lines)
