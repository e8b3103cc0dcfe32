"""Checks that a PyTorch function and its JAX port agree, and that a derivative is right."""

from parity._compare import compare
from parity._device import current_device, on_device
from parity._gradients import check_gradients
from parity._input_files import load_inputs, save_inputs
from parity._inputs import Constant
from parity._modules import compare_modules, copy_weights
from parity._optimizers import compare_optimizers
from parity._report import Finding, Measurement, Report
from parity._search import search
from parity._twin import Check, Twin, pytest_cases

__all__ = [
    "Check",
    "Constant",
    "Finding",
    "Measurement",
    "Report",
    "Twin",
    "check_gradients",
    "compare",
    "compare_modules",
    "compare_optimizers",
    "copy_weights",
    "current_device",
    "load_inputs",
    "on_device",
    "pytest_cases",
    "save_inputs",
    "search",
]
