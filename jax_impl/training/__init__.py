"""Repeatable data."""

from jax_impl.training._loader import SeededLoader, fingerprint

__all__ = ["SeededLoader", "fingerprint"]
