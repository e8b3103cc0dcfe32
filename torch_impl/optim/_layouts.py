"""The dtypes and strides that torch's fused AdamW needs, and copies for tensors that lack them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_impl._sums import wide_dtype
from torch_impl.devices import on_accelerator

_BATCH_ELEMENTS = 1 << 26


def is_fusable(tensor: Tensor) -> bool:
    """The fused kernel ignores strides, so it needs a dense tensor in the moments' dtype."""
    if tensor.dtype != moment_dtype(tensor):
        return False
    return (
        tensor.is_contiguous()
        or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    )


def moment_dtype(param: Tensor) -> torch.dtype:
    """A squared gradient underflows in float16, and bfloat16 rounds a decay of 0.999 away."""
    return wide_dtype(param.dtype)


def empty_working_copy(param: Tensor) -> Tensor:
    """A dense tensor in the moments' dtype, with the parameter's order of axes in memory."""
    return torch.empty_like(param, dtype=moment_dtype(param))


def has_same_layout(weights: Tensor, tensor: Tensor) -> bool:
    same_kind = tensor.dtype == weights.dtype and tensor.device == weights.device
    return same_kind and tensor.stride() == weights.stride()


def match_layouts(weights: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    found = [
        x if has_same_layout(w, x) else torch.empty_like(w)
        for w, x in zip(weights, tensors, strict=True)
    ]
    if others := [index for index, tensor in enumerate(tensors) if found[index] is not tensor]:
        torch._foreach_copy_(
            [found[index] for index in others], [tensors[index] for index in others]
        )
    return found


def batches(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yields the tensors to copy at once: one on a CPU, and elsewhere enough to save launches."""
    batch, elements = [], 0
    for pair in pairs:
        batch.append(pair)
        elements += pair[1].numel()
        if elements >= _BATCH_ELEMENTS or not on_accelerator(pair[1]):
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch
