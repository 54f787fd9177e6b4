"""Measures memory and time, and finds out what the memory was used for. `profiler` is the entry point."""
