"""The check `reload`: the exported state loads strictly into a plain model, which then has the trained weights."""

import re
from dataclasses import replace

from repro.analysis.comparison import equal
from repro.analysis.context import CheckContext
from repro.protocol import records
from repro.results.failures import classify_error, first_failure
from repro.results.finding import CheckResult, Inconclusive
from repro.results.reader import PassRecords


def reload(context: CheckContext) -> CheckResult:
    """Check that exporting and loading raised no error, and that the loaded tensors equal the trained ones."""
    values = context.comparison.variant
    launch, path = values.parent, values.folders[0] / records.RELOAD
    if not path.exists() and not launch.exited_cleanly:
        raise Inconclusive(f"the export did not finish: {first_failure(launch).summary}")
    record = launch.read(records.ReloadRecord, path)
    if error := record.export_error or record.load_error:
        if record.unsupported or classify_error(error) != "crash":
            raise Inconclusive(f"{record.method} met a limit of this stack or machine: {error}")
        return replace(_describe_error(record, values), kind="export", raw_error=error)
    trained, loaded = values.snapshot("end"), values.snapshot("reloaded")
    if not loaded or not all(tensor.finite() for tensor in trained.values()):
        raise Inconclusive("the trained weights are not finite, or the loaded ones were not recorded")
    trained = trained | {name: buffer for name, buffer in values.snapshot("end_buffers").items() if buffer.finite()}
    if wrong := [name for name in trained if name in loaded and not equal(loaded[name], trained[name])]:
        summary = f"{record.method} loads, but {len(wrong)} of {len(trained)} tensors are not the trained ones"
        summary += f", {wrong[0]} first"
        return CheckResult.exact(summary, len(wrong), tensor=wrong[0], code="wrong_values", kind="export")
    return CheckResult.exact(f"{record.method} loads strictly, and gives all {len(loaded)} trained tensors")


def _describe_error(record: records.ReloadRecord, values: PassRecords) -> CheckResult:
    """Return the violation for an export or a load that raised. It lists the first problem of each kind."""
    if record.export_error:
        return CheckResult.exact(f"{record.method} fails: {_one_line(record.export_error)}", 1, code="export_failed")
    shapes = record.shapes
    problems = {
        "missing_keys": [f"Missing key {name}{_tie(name, values)}" for name in record.missing],
        "unexpected_keys": [f"Unexpected key {name}" for name in record.unexpected],
        "shape_mismatch": [f"size mismatch for {name}: {got}, not {wanted}" for name, (got, wanted) in shapes.items()],
    }
    firsts = {code: phrases[0] for code, phrases in problems.items() if phrases}
    names = [*record.missing, *record.unexpected, *shapes]
    text = "; ".join(firsts.values()) or _one_line(record.load_error or "")
    more = f" (and {len(names) - len(firsts)} more)" if len(names) > len(firsts) else ""
    code = "shape_mismatch" if shapes else next(iter(firsts), "load_failed")
    summary = f"a plain model refuses {record.method}: {text}{more}"
    return CheckResult.exact(summary, len(names) or 1, tensor=next(iter(names), None), code=code)


def _tie(name: str, values: PassRecords) -> str:
    """Return a phrase that names the weight to which this one is tied: one that began equal and changed equally."""
    start, end = values.snapshot("start"), values.snapshot("end")
    if name not in start or name not in end or equal(start[name], end[name]):
        return ""
    twins = (other for other in end if other != name and other in start and equal(end[other], end[name]))
    return next((f", which is tied to {twin}" for twin in twins if equal(start[twin], start[name])), "")


def _one_line(error: str) -> str:
    return re.sub(r"\s+", " ", error)[:400]
