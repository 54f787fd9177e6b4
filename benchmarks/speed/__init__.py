"""Measures how fast the tool is, as ratios between timings of one run. docs/figures.md has the results."""
