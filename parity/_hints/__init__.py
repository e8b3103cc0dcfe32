"""Likely causes of a mismatch. A hint is given only if there is evidence for it."""
