"""Temporary: old names that tests/synthetic.py still imports. repro.worker.capture has the code."""

# ruff: noqa
# mypy: ignore-errors
from repro.worker.capture import sketch
from repro.worker.capture.sketch import CHUNK, UpdateState as Trained

sums_of = lambda xp, values, first, update=None: sketch.stats_of(xp, values, range(first, first + len(values)), update)
sketch_of = lambda xp, values, first: sketch.sketch_of(xp, values, range(first, first + len(values)))
