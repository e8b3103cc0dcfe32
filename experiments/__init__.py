"""Experiment scripts, run from a checkout as `python -m experiments.NAME`."""
