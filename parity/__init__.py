"""Checks that two implementations agree, in PyTorch, JAX or NumPy, and that derivatives are right."""

from parity._bridges.bridges import as_jax, as_torch
from parity._checks.functions import compare
from parity._checks.gradients import check_gradients
from parity._checks.initialization import compare_initialization
from parity._checks.modules import compare_modules
from parity._checks.optimizers import compare_optimizers
from parity._checks.search import search
from parity._checks.training import compare_training
from parity._checks.twin import Check, Twin, pytest_cases
from parity._core.accept import Accept
from parity._core.input_files import load_inputs, save_inputs
from parity._core.inputs import Constant
from parity._isolation.devices import current_device, on_device
from parity._report import Finding, Measurement, Origin, Report, Site, WeightSource
from parity._transfer.optimizers import copy_optimizer_state
from parity._transfer.runs import copy_run
from parity._transfer.weights import copy_weights

__all__ = [
    "Accept",
    "Check",
    "Constant",
    "Finding",
    "Measurement",
    "Origin",
    "Report",
    "Site",
    "Twin",
    "WeightSource",
    "as_jax",
    "as_torch",
    "check_gradients",
    "compare",
    "compare_initialization",
    "compare_modules",
    "compare_optimizers",
    "compare_training",
    "copy_optimizer_state",
    "copy_run",
    "copy_weights",
    "current_device",
    "load_inputs",
    "on_device",
    "pytest_cases",
    "save_inputs",
    "search",
]
