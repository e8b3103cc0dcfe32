"""Inputs, tolerances and judging, all on NumPy arrays. Nothing here imports a framework."""
