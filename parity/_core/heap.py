"""Returns freed memory to the system between the stages of a large comparison."""

import ctypes
import gc
import sys


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which a model's larger arrays cannot reuse."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
