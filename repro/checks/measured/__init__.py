"""Checks on memory and time."""
