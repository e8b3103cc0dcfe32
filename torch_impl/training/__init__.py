"""Repeatable data."""

from torch_impl.training._loader import SeededLoader, fingerprint

__all__ = ["SeededLoader", "fingerprint"]
