"""Distils a Hugging Face causal language model, from a live teacher or a cache."""
