"""Compares GPT-2 with a scanned port that shares no names, and measures the time and memory."""
