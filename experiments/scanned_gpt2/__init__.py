"""GPT-2 against a scanned port without names: the time and memory that pairing and placing take."""
