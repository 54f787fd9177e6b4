"""How fast the loop is, as ratios within one run. docs/figures.md has the results."""
