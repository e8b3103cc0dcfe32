"""Recall from a text that a frozen language model no longer sees."""
