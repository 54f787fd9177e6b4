"""Do the checks catch planted faults, and leave healthy runs alone? docs/tolerances.md has the results."""
