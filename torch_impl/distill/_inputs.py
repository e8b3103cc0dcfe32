"""Converts NumPy arrays and lists to tensors."""

from typing import Any

import numpy as np
import torch


def as_tensor(
    array: Any, dtype: torch.dtype | None = None, *, device: torch.device | None = None
) -> Any:
    if is_dtensor(array):
        raise TypeError("only bucket_loss takes a DTensor; pass its full_tensor()")
    if type(array) in (int, float):  # A copy from the host would wait for the device.
        return torch.full((), array, dtype=dtype, device=device)
    if isinstance(array, np.ndarray):
        array = array.copy()  # torch takes neither read-only nor reversed arrays
    return None if array is None else torch.as_tensor(array, dtype=dtype, device=device)


def as_tensor_or_dtensor(
    array: Any, dtype: torch.dtype | None = None, *, device: torch.device | None
) -> Any:
    if is_dtensor(array):
        return array if dtype is None else array.to(dtype)
    return as_tensor(array, dtype, device=device)


def is_dtensor(array: Any) -> bool:
    return hasattr(array, "placements")
