"""The commands that take the text of a bug report: `import` and `triage`."""

import sys
from datetime import datetime
from typing import Annotated

import typer

from repro.cli.options import JsonFlag, json_text
from repro.cli.running import OutFolder, program_name
from repro.protocol.io import write_text
from repro.utils.errors import BadInput
from repro.utils.text import printable

_TEXT = "The report's text, or `gh issue view --json`'s"
_Day = Annotated[
    datetime | None, typer.Option("--date", metavar="DAY", formats=["%Y-%m-%d"], help="The report's date.")
]


def import_report(
    file: Annotated[str, typer.Argument(metavar="FILE", help=f"{_TEXT}; - for stdin.")], day: _Day = None
) -> None:
    """Print a draft case for a bug report. Runs nothing, and uses no network."""
    from repro.importer.draft import NO_COMMAND, format_draft, make_draft
    from repro.importer.environment import load_release_index
    from repro.importer.source import read_local_report, source_name

    draft = make_draft(read_local_report(file), day.date() if day else None, load_release_index())
    sys.stdout.buffer.write(format_draft(draft).encode())  # A case is UTF-8, whatever the locale.
    sys.stdout.flush()
    _print_questions(source_name(file), draft.questions)
    if not draft.runnable:
        raise BadInput(f"{source_name(file)}: {NO_COMMAND}; what was printed is a skeleton for a workload")


def triage_report(
    source: Annotated[str, typer.Argument(metavar="FILE", help=f"{_TEXT}; an issue's URL; or - for stdin.")],
    day: _Day = None,
    stack: Annotated[str | None, typer.Option(metavar="NAME", help="Run this shipped stack, and no other.")] = None,
    trust: Annotated[bool, typer.Option("--trust", help="Run the report's script without a sandbox.")] = False,
    out: OutFolder = None,
    as_json: JsonFlag = False,
) -> None:
    """Decide a bug report as it was filed, on the reporter's versions and on the newest."""
    from repro.importer.draft import make_draft
    from repro.importer.environment import load_release_index
    from repro.importer.source import case_name, read_any_report, source_name
    from repro.report.terminal import print_report
    from repro.triage.reply import REPLY, answer, bisect_command, reply_text, triage_data
    from repro.triage.run import triage

    index = load_release_index()
    draft = make_draft(read_any_report(source), day.date() if day else None, index)
    _print_questions(source_name(source), draft.questions)
    result = triage(draft, case_name(source), index, stack, trust, out)
    write_text(reply := result.reported.folder / REPLY, reply_text(result))
    if as_json:
        print(json_text(triage_data(result)))
    else:
        print_report(result.reported, program_name())
        lines = {
            "Answer": " ".join(answer(result)),
            "Bisect": bisect_command(result),
            "Case": result.case_file,
            "Reply": reply,
        }
        print("", *(f"{label:<9}{printable(str(text))}" for label, text in lines.items() if text), sep="\n")
    raise typer.Exit(result.reported.verdict.exit_code)


def _print_questions(name: str, questions: list[str]) -> None:
    for question in questions:
        print(f"{name}: open question: {question}", file=sys.stderr)
