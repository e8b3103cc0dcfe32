"""Distils a draft head from a real language model, and decodes with it speculatively."""
