"""Reproduces distributed-training bug reports. This file is copied into every stack: it imports nothing."""

__version__ = "0.1.0"
