"""Pairs the weights of two models: by name, by execution, and against the values that a port holds."""
