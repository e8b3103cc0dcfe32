"""Runs two training loops side by side, and explains the first step at which their weights part."""
