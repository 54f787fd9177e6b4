"""Captures the values of a training run: batches, losses, gradients and weights. `recorder` is the entry point."""
