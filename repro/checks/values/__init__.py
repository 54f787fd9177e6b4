"""Checks on shapes and trained values, and the search for the first thing that differs."""
