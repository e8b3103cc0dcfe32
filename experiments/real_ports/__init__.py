"""Runs the harness on ports that other people wrote: in transformers, and in optax."""
