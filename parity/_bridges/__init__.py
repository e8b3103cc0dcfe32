"""Runs a function or a model of one framework inside the other, with its gradients."""
