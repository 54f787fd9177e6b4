"""Reads and validates case files, and resolves every variant into explicit settings."""
