"""Pairs the weights of two models by name or by execution, and checks the values that a port holds."""
