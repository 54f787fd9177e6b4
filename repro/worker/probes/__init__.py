"""Temporary: old names that tests/synthetic.py still imports. repro.worker.capture has the code."""
