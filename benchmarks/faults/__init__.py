"""Measures whether the checks catch planted faults and pass healthy runs. docs/tolerances.md has the results."""
