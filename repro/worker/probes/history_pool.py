"""Temporary: old names that tests/synthetic.py still imports. repro.worker.capture has the code."""

# ruff: noqa
# mypy: ignore-errors
from repro.worker.capture.aggregate import ShardSketch as Share, write_history
