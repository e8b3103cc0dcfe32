"""Carries gradients, weights, optimizer states and training runs between the frameworks."""
