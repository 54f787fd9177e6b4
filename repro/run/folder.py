"""Creates run folders, and opens and judges existing ones. docs/run-folder.md describes their contents."""

import errno
import json
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from repro.case.schema import check_name
from repro.protocol.io import write_text
from repro.protocol.job import FORMAT
from repro.results.run_spec import RunSpec
from repro.run.describe import Description
from repro.run.options import FLAGS, RerunOptions, RunOptions
from repro.utils.errors import BadInput
from repro.verdict.chart_data import Details, details_of
from repro.verdict.evaluate import CellEvaluator
from repro.verdict.judge import Verdict, examine

RUN = "run.json"
CASE = "case.yaml"
VERDICT = "verdict.json"
SUMMARY = "summary.json"
"""The table of `repro all`. It lies in that command's folder, beside a run folder for each case."""
RECORDS = "records"
LOCK = "lock.txt"


@dataclass(frozen=True)
class RunFile:
    """The contents of `run.json`."""

    format: int
    question: RunSpec
    """Everything that the judge needs besides the records."""
    description: Description
    options: RerunOptions | None = None
    """The options of the run. After `read_run`, this is None only if an old folder's rerun line is unreadable."""


@dataclass(frozen=True)
class RunResult:
    """A judged run. `details` and `case` are empty until `with_details` adds them."""

    folder: Path
    description: Description
    verdict: Verdict
    options: RerunOptions | None = None
    cells: list[CellEvaluator] = field(default_factory=list, repr=False, compare=False)
    """What the verdict was worked out from, which `with_details` reuses."""
    details: Details = field(default_factory=Details)
    case: str = ""
    """The text of the case file."""


def default_folder(case: str) -> Path:
    """Return the folder under ./runs for a run of the case that starts now."""
    return Path("runs", f"{case}-{time.strftime('%Y%m%d-%H%M%S')}")


def claim_folder(out: Path | None, case: str, records: bool = True) -> Path:
    """Create and return a folder that no other run has used or can get: `out`, or else a new one under ./runs.

    `records` is False for the folder of `repro all`, which holds run folders instead of records.
    """
    if out is None:
        return _new_default_folder(case)
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise FileExistsError
        # If two runs both saw an empty folder, one of them fails here.
        if records:
            (out / RECORDS).mkdir()
        else:
            (out / SUMMARY).touch(exist_ok=False)
    except FileExistsError:
        raise BadInput(f"--out: {out} is in use, and results are never overwritten; name a new folder") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BadInput(f"--out: {out} cannot be made: {error.strerror}") from None
    return out


def _new_default_folder(case: str) -> Path:
    """Create the default folder, with a number after its name if another run took it in the same second."""
    first = default_folder(case)
    first.parent.mkdir(exist_ok=True)
    folder, attempt = first, 1
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        attempt += 1
        folder = Path(f"{first}-{attempt}")


def write_run_file(folder: Path, spec: RunSpec, description: Description, options: RunOptions) -> None:
    """Write `run.json`. It stores the options of `RerunOptions` only, with the scale at which the run took place."""
    run = RunFile(FORMAT, spec, description, replace(options, scale=spec.scale))
    write_text(folder / RUN, TypeAdapter(RunFile).dump_json(run, indent=2).decode() + "\n")


def judge_folder(folder: Path) -> RunResult:
    """Judge the records of a run folder afresh, and write nothing."""
    run = read_run(folder)
    verdict, cells = examine(run.question, folder / RECORDS)
    return RunResult(folder, run.description, verdict, run.options, cells)


def with_details(result: RunResult) -> RunResult:
    """Return the result of `judge_folder` with what posted reports also need: the chart data and the case's text.

    Nothing is judged again. The evaluators hold tensors, so the returned result lets go of them.
    """
    case = result.folder / CASE
    text = case.read_text(encoding="utf-8", errors="replace") if case.is_file() and not case.is_symlink() else ""
    return replace(result, cells=[], details=details_of(result.cells), case=text)


def read_run(folder: Path) -> RunFile:
    """Read and validate `run.json`, which may come from a stranger."""
    path = folder / RUN
    if not path.is_file():
        raise BadInput(f"{path.parent} is not a run folder: it has no {RUN}")
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
            raise BadInput(f"{path}: format {data['format']} is not one that this version reads; upgrade it")
        run = TypeAdapter(RunFile).validate_python(data)
        _check_variant_names(run.question)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is damaged: {error}") from None
    return run if run.options else replace(run, options=_options_of_old_run(run.description.rerun))


def _options_of_old_run(rerun: str) -> RerunOptions | None:
    """Recover the options from the rerun line, for a folder that was written before `run.json` stored them.

    This is the only place where that line is parsed. An unreadable line gives None, so the folder can still be judged.
    """
    try:
        _, case, *words = shlex.split(rerun)
        stated: dict[str, Any] = {"case": case, "fixed": FLAGS["fixed"].name in words}
        for name, flag in FLAGS.items():
            if name != "fixed" and (values := [value for word, value in pairwise(words) if word == flag.name]):
                stated[name] = values if name in ("pins", "cells") else values[0]
        return TypeAdapter(RerunOptions).validate_python(stated)
    except ValueError:
        return None


def _check_variant_names(spec: RunSpec) -> None:
    """Raise ValueError unless every name is safe to use as a path inside the folder."""
    if not spec.units or not all(variant.launches for variant in spec.units):
        raise ValueError("it lists nothing that was run")
    for variant in spec.units:
        for name in (variant.cell or variant.variant, variant.variant, *variant.launches):
            check_name(name)
