"""Likely causes of a mismatch. Each is given on evidence, and comes with its fix."""
