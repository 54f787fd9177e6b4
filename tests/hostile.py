"""Makes a run whose title, error and tensor names would each be markup in some format."""

from pathlib import Path

import numpy as np

from repro.protocol import records
from repro.protocol.io import append_json, write_json
from tests.synthetic import Training, keep_run, prepare, write_pass

MARKUP = (
    "</title></pre></details><script>document.title='run'</script><img src=x onerror=alert(1)> ]]> &amp; "
    "[a](http://b.example) ![c](d) **e** _f_ ~~g~~ `h` ``` | \\| $\\frac$ @someone #12 GH-12 "
    ":smile: www.i.example {{ 7*7 }}"
)
TENSOR = "<b>$\\x$|`&_*.weight"


def hostile_run():
    """Write the run folder ./run, in which one variant has wrong gradients and another has crashed, and return it."""
    variants = {"first": {}, "second": {}, "third": {}}
    plan = prepare(title=f"{MARKUP} \x1b[2J\x07", issue="javascript:alert(1)", variants=variants)
    for name, factor in (("first", 1), ("second", 30)):
        values = {key: {TENSOR: np.linspace(1, 2, 64) * size} for key, size in (("start", 0.02), ("update", 0.005))}
        training = Training(**values, gradients={TENSOR: np.linspace(1, 2, 64) ** factor})
        write_pass(Path("records", name, "values"), training, "main", 2)
    failed = Path("records/third/values")
    write_json(failed / records.LAUNCH, records.LaunchRecord("exited", code=1))
    append_json(failed / "rank-0" / records.EVENTS, records.Event(1e9, 1, "main", "backward", 2))
    error = f"ValueError: {MARKUP}"
    write_json(
        failed / "rank-0" / records.OUTCOME, records.Outcome(1e9, error, f"Traceback\n```\n\0\x1b\ufffe\n{error}")
    )
    return keep_run(plan)
