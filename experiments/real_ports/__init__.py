"""Runs the harness on third-party ports: in transformers, Equinox, Haiku and optax."""
