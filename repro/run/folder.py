"""A run folder: making a new one, and opening an old one. docs/run-folder.md describes it."""

import errno
import json
import time
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from repro.case.schema import check_name
from repro.protocol.io import write_text
from repro.protocol.job import FORMAT
from repro.results.run_spec import RunSpec
from repro.run.describe import Description
from repro.utils.errors import BadInput
from repro.verdict.chart_data import Details, details_of
from repro.verdict.judge import Verdict, examine

RUN = "run.json"
CASE = "case.yaml"
VERDICT = "verdict.json"
SUMMARY = "summary.json"
"""In the folder of `repro all`, beside a run folder for each case."""
RECORDS = "records"
LOCK = "lock.txt"


@dataclass(frozen=True)
class RunFile:
    """`run.json`."""

    format: int
    question: RunSpec
    description: Description


@dataclass(frozen=True)
class RunResult:
    folder: Path
    description: Description
    verdict: Verdict
    details: Details = field(default_factory=Details)
    case: str = ""
    """Its text."""


def default_folder(case: str) -> Path:
    return Path("runs", f"{case}-{time.strftime('%Y%m%d-%H%M%S')}")


def claim_folder(out: Path | None, case: str, records: bool = True) -> Path:
    """A folder that no other run has used or can get: `out`, or a new one under ./runs."""
    if out is not None:
        try:
            out.mkdir(parents=True, exist_ok=True)
            if any(out.iterdir()):
                raise FileExistsError
            # Of two runs that both found it empty, one fails here.
            (out / RECORDS).mkdir() if records else (out / SUMMARY).touch(exist_ok=False)
        except FileExistsError:
            raise BadInput(f"--out: {out} is in use, and results are never overwritten; name a new folder") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise BadInput(f"--out: {out} cannot be made: {error.strerror}") from None
        return out
    first = default_folder(case)
    first.parent.mkdir(exist_ok=True)
    for attempt in count(1):
        folder = first if attempt == 1 else Path(f"{first}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError("unreachable")


def write_run(folder: Path, run: RunFile) -> None:
    write_text(folder / RUN, TypeAdapter(RunFile).dump_json(run, indent=2).decode() + "\n")


def judge_folder(folder: Path, detailed: bool = False) -> RunResult:
    """Judge the records afresh. Writes nothing. Only a `detailed` one has `details` and `case`."""
    run, case = read_run(folder), folder / CASE
    verdict, cells = examine(run.question, folder / RECORDS)
    if not detailed:
        return RunResult(folder, run.description, verdict)
    text = case.read_text(encoding="utf-8", errors="replace") if case.is_file() and not case.is_symlink() else ""
    return RunResult(folder, run.description, verdict, details_of(cells), text)


def read_run(folder: Path) -> RunFile:
    path = folder / RUN
    if not path.is_file():
        raise BadInput(f"{path.parent} is not a run folder: it has no {RUN}")
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
            raise BadInput(f"{path}: format {data['format']} is not one that this version reads; upgrade it")
        run = TypeAdapter(RunFile).validate_python(data)
        _check_units(run.question)
        return run
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is damaged: {error}") from None


def _check_units(question: RunSpec) -> None:
    """Their names become paths, and must not lead out of the folder."""
    if not question.units or not all(unit.launches for unit in question.units):
        raise ValueError("it lists nothing that was run")
    for unit in question.units:
        for name in (unit.cell or unit.variant, unit.variant, *unit.launches):
            check_name(name)
