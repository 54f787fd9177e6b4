"""Measures memory and time, and finds out where the memory went."""
