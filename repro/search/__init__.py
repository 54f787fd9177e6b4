"""Bisect and shrink: pure searches over an injected probe, and the probe that runs a case."""
