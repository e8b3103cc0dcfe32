"""Allocates and initialises a model that was built on the meta device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torch_impl.training._building import shard_like

ModelT = TypeVar("ModelT", bound=nn.Module)


@torch.no_grad()
def materialize(model: ModelT, device: torch.device | str = "cpu") -> ModelT:
    """Allocate and initialise a model that was built on the meta device, sharded or not.

    It calls each module's `reset_parameters`, and keeps tied parameters tied. A parameter that no
    module resets is NaN until it is loaded.

    A non-persistent buffer, which no checkpoint holds, is rebuilt by `reset_parameters`, by
    `reset_buffers`, or by constructing its module again from its `config`, as Hugging Face's
    rotary embeddings allow.

    Args:
        model: A model whose parameters are all on the meta device.
        device: Where to allocate it.

    Returns:
        The same model.

    Raises:
        ValueError: If a parameter is already allocated, or a non-persistent buffer cannot be rebuilt.

    Examples:
        >>> import torch
        >>> from torch_impl.training import build, materialize
        >>> norm = build(lambda: torch.nn.LayerNorm(2), device="meta")
        >>> materialize(norm).weight.tolist()
        [1.0, 1.0]
    """
    named = list(model.named_parameters(remove_duplicate=False))
    if allocated := [name for name, param in named if not param.is_meta]:
        raise ValueError(
            f"{allocated[0]} is not on the meta device, and materializing would erase it"
        )
    first_names = {param: name for name, param in reversed(named)}
    ties = {name: first_names[param] for name, param in named if name != first_names[param]}
    model.to_empty(device=device)
    for name, first in ties.items():
        _assign(model, name, model.get_parameter(first))
    for tensor in *model.parameters(), *model.buffers():
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)
    saved, not_rebuilt = model.state_dict().keys(), []
    for prefix, module in reversed(list(model.named_modules())):  # children first, as when built
        names = [
            name for name, _ in module.named_buffers(prefix, recurse=False) if name not in saved
        ]
        with _unsharded(module):
            not_rebuilt += _reset(module, names, device)
    if not_rebuilt:
        raise ValueError(
            f"these non-persistent buffers cannot be rebuilt: {', '.join(sorted(not_rebuilt))}; "
            "give their modules a reset_buffers() that fills them"
        )
    return model


def _assign(module: nn.Module, name: str, param: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, param)


@contextmanager
def _unsharded(module: nn.Module) -> Iterator[None]:
    """Gather its parameters for `reset_parameters`, so that a seed gives one result on any mesh."""
    named = module.named_parameters() if hasattr(module, "reset_parameters") else ()
    sharded = {name: param for name, param in named if isinstance(param, DTensor)}
    for name, param in sharded.items():
        _assign(module, name, nn.Parameter(param.full_tensor()))
    yield
    for name, param in sharded.items():
        param.copy_(shard_like(param, module.get_parameter(name).detach()))
        _assign(module, name, param)


def _reset(module: Any, non_persistent: list[str], device: torch.device | str) -> list[str]:
    """Reset it, and return the non-persistent buffers that still depend on their old values."""
    if not non_persistent:
        getattr(module, "reset_parameters", lambda: None)()
        return []
    attributes = [name.rpartition(".")[2] for name in non_persistent]
    results = []
    for fill_value in 0, 1:
        for attribute in attributes:
            getattr(module, attribute).fill_(fill_value)
        _rebuild(module, attributes, device)
        results.append([getattr(module, attribute).clone() for attribute in attributes])
    return [
        name for name, *pair in zip(non_persistent, *results, strict=True) if not torch.equal(*pair)
    ]


def _rebuild(module: Any, attributes: list[str], device: torch.device | str) -> None:
    methods = [
        getattr(module, name)
        for name in ("reset_parameters", "reset_buffers")
        if hasattr(module, name)
    ]
    with torch.device(device):
        for method in methods:
            method()
        if methods or not hasattr(module, "config"):
            return
        try:
            fresh = type(module)(module.config)
        except TypeError:  # it takes more than its config
            return
    for attribute in attributes:
        getattr(module, attribute).copy_(getattr(fresh, attribute))
