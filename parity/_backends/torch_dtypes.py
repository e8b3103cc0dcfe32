"""Keeps track of the dtype that each widened tensor would have had, so that code can be shown that one.

A wrapper may assert a 16-bit dtype or choose its kernel by the dtype. Shown the dtypes of real use,
it takes the path of real use, while all its arithmetic is in float64.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parity._backends.torch_tensors import storage_address, tensors_in


class WrittenDtypes:
    def __init__(self) -> None:
        self._by_storage: dict[int, torch.dtype] = {}

    def __getitem__(self, tensor: Tensor) -> torch.dtype:
        if tensor.dtype != torch.float64:
            return tensor.dtype
        return self._by_storage.get(storage_address(tensor), tensor.dtype)

    def __setitem__(self, tensor: Tensor, dtype: torch.dtype) -> None:
        if address := storage_address(tensor):
            self._by_storage[address] = dtype

    def of_result(self, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
        """The dtype of an operator's floating results, by torch's rules of promotion."""
        values = (*args, *kwargs.values())
        asked = [x for x in values if isinstance(x, torch.dtype) and x.is_floating_point]
        floats = [x for x in tensors_in(values) if x.is_floating_point()]
        # torch itself asks for float64 to mean the dtype of an operand, as in `new_zeros`.
        if asked and (asked[0] != torch.float64 or not floats):
            return asked[0]
        dtypes = [self[x] for x in [x for x in floats if x.ndim] or floats]
        wide = [dtype for dtype in dtypes if dtype.itemsize > 1] or [torch.get_default_dtype()]
        return functools.reduce(torch.promote_types, wide)
