"""Benchmarks of the virtual GPU's speed and accuracy."""
