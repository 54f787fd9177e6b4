"""Starts the ranks of a launch, watches them until they end, and records how they ended.

A launch is one start of all the ranks of a job. The host is the `repro` process that the user started. It either runs
the ranks as its own children, or has an agent run them on each node. On every machine the ranks are started by one
worker process, `python -m repro.worker train`, which uses PyTorch's elastic launcher.
"""
