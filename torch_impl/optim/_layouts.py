"""The dtypes and strides that torch's fused AdamW needs, and copies for tensors that lack them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_impl._sums import wide_dtype
from torch_impl.devices import on_accelerator

_BATCH_ELEMENTS = 1 << 26


def suits_the_kernel(tensor: Tensor) -> bool:
    """The fused kernel walks its operands' memory in step, whatever their strides, in one dtype."""
    if tensor.dtype != moment_dtype(tensor):
        return False
    return (
        tensor.is_contiguous()
        or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    )


def moment_dtype(param: Tensor) -> torch.dtype:
    """A squared gradient underflows in float16, and a decay of 0.999 changes no bfloat16."""
    return wide_dtype(param.dtype)


def working_like(param: Tensor) -> Tensor:
    """Without gaps, and with the axes in the same order in memory."""
    return torch.empty_like(param, dtype=moment_dtype(param))


def is_alike(weights: Tensor, tensor: Tensor) -> bool:
    same_kind = tensor.dtype == weights.dtype and tensor.device == weights.device
    return same_kind and tensor.stride() == weights.stride()


def laid_out_like(weights: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    found = [
        x if is_alike(w, x) else torch.empty_like(w) for w, x in zip(weights, tensors, strict=True)
    ]
    if others := [index for index, tensor in enumerate(tensors) if found[index] is not tensor]:
        torch._foreach_copy_(
            [found[index] for index in others], [tensors[index] for index in others]
        )
    return found


def batches(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Those that have a copy together: on a CPU one, and else enough to be worth the launches."""
    batch, elements = [], 0
    for pair in pairs:
        batch.append(pair)
        elements += pair[1].numel()
        if elements >= _BATCH_ELEMENTS or not on_accelerator(pair[1]):
            yield batch
            batch, elements = [], 0
    yield from [batch] if batch else []
