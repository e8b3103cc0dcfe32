"""Checks that a PyTorch function and its JAX port agree, and that a derivative is right."""

from parity._compare import compare
from parity._gradients import check_gradients
from parity._inputs import Constant
from parity._report import Finding, Measurement, Report
from parity._twin import Check, Twin

__all__ = [
    "Check",
    "Constant",
    "Finding",
    "Measurement",
    "Report",
    "Twin",
    "check_gradients",
    "compare",
]
