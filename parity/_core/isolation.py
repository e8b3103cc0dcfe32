"""Keeps a check from changing the caller's global state."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def preserve_rng() -> Iterator[None]:
    """Silence warnings, and restore every global random generator that a side may use."""
    with ExitStack() as stack, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            stack.enter_context(torch.random.fork_rng(devices=devices))
        yield
