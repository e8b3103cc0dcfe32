"""Takes tensors, NumPy arrays and lists alike."""

from typing import Any

import numpy as np
import torch


def as_tensor(
    array: Any, dtype: torch.dtype | None = None, *, device: torch.device | None = None
) -> Any:
    if hasattr(array, "placements"):
        raise TypeError(
            "bucket_loss takes no DTensor. Under tensor parallelism pass head.full_tensor(); under "
            "FSDP2 call it inside the forward pass of the module that holds the head"
        )
    if isinstance(array, np.ndarray):
        array = array.copy()  # torch takes neither read-only nor reversed arrays
    return None if array is None else torch.as_tensor(array, dtype=dtype, device=device)
