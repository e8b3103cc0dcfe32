"""Inputs, tolerances and comparisons, in NumPy alone."""
