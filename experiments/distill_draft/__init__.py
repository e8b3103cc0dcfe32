"""Distils a head that drafts five tokens from one hidden state of a real language model."""
