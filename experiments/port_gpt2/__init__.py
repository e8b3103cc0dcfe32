"""Checks a Flax GPT-2 against the original, then with one porting mistake at a time."""
