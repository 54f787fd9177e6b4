"""Trains and measures inside the stack under test. It never judges, and imports only `repro.contract`."""
