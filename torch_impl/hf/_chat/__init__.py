"""Reads conversations, and tokenizes them with labels on the assistant's turns."""
