"""The computations that several checks share: comparisons, tolerances, calibration and memory figures."""
