"""Builds a model in a dtype or on a device, and loads weights into it."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from twinspec.training import LoadedKeys, compare_keys, without_extra_state

ModelT = TypeVar("ModelT", bound=nn.Module)


def build(
    make: Callable[[], ModelT],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> ModelT:
    """Build a model under another default dtype or device, and restore the defaults afterwards.

    Unlike `model.to(dtype)`, it leaves alone a buffer that asks for a dtype of its own, such as
    float32 rotary frequencies.

    Args:
        make: Constructs the model.
        dtype: The default floating-point dtype while `make` runs.
        device: The default device while `make` runs. After "meta", call `materialize`.

    Returns:
        What `make` returned.

    Examples:
        >>> import torch
        >>> from torch_impl.training import build
        >>> layer = build(lambda: torch.nn.Linear(2, 2), dtype=torch.bfloat16)
        >>> layer.weight.dtype, torch.get_default_dtype()
        (torch.bfloat16, torch.float32)
    """
    previous_dtype = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype or previous_dtype)
        with torch.device(device or torch.get_default_device()):
            return make()
    finally:
        torch.set_default_dtype(previous_dtype)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> LoadedKeys:
    """Load the weights whose names the model has, in place, and list the names that differ.

    Keys that end in `_extra_state` are ignored. To load a JAX model's weights, use
    `parity.copy_weights`.

    Args:
        model: The model, which may be sharded or wrapped in DDP.
        weights: A state dict. Its tensors may be unsharded.

    Returns:
        The model's names that are `missing` from the weights, and the `unexpected` ones.

    Raises:
        ValueError: If a shape differs, or the model is on the meta device. Nothing is loaded then.

    Examples:
        >>> import torch
        >>> from torch_impl.training import load_weights
        >>> load_weights(torch.nn.Linear(2, 2), {"weight": torch.eye(2), "scale": torch.ones(2)})
        LoadedKeys(missing=['bias'], unexpected=['scale'])
    """
    model = model.module if isinstance(model, DistributedDataParallel) else model
    current = without_extra_state(model.state_dict())
    given = without_extra_state(weights)
    keys = compare_keys(*({name: x.shape for name, x in side.items()} for side in (current, given)))
    if on_meta := [name for name, x in current.items() if x.is_meta]:
        raise ValueError(
            f"{on_meta[0]} is on the meta device, which keeps nothing; call materialize first"
        )
    model.load_state_dict(
        {name: shard_like(current[name], x) for name, x in given.items() if name in current},
        strict=False,
    )
    return keys


def shard_like(target: Tensor, value: Tensor) -> Tensor:
    if not isinstance(target, DTensor) or isinstance(value, DTensor):
        return value
    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
