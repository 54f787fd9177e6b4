"""Applies a case's checks to the records of a run, and derives the status and the cause."""
