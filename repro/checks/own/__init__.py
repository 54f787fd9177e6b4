"""Checks of one variant on its own, the reference included."""
