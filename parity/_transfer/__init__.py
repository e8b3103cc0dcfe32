"""Copies weights, optimizer states and training runs between two paired models."""
