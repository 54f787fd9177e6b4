"""Trains and measures inside the stack under test, and writes records. It never judges them.

The worker runs on Python 3.10 and torch 2.4 onwards. It imports only the standard library, NumPy, the stack,
`repro.protocol` and `repro.registry`. To follow a job, read `launcher`, then `rank`, then `train`.
"""
