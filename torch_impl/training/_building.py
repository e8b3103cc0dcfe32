"""Making a model's weights: in a precision, from the meta device, or from saved ones."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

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
    """Call `make` with other defaults, and put them back. Unlike `.to`, it narrows no buffer.

    Example:
        >>> build(lambda: nn.Linear(2, 2), dtype=torch.bfloat16).weight.dtype, torch.get_default_dtype()
        (torch.bfloat16, torch.float32)
    """
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype or before)
        with torch.device(device or torch.get_default_device()):
            return make()
    finally:
        torch.set_default_dtype(before)


@torch.no_grad()
def materialize(model: ModelT, device: torch.device | str = "cpu") -> ModelT:
    """Give storage to a model that was built on the meta device, sharded or not. Ties are kept.

    Each module's `reset_parameters` is called; a parameter that none sets is NaN until it is loaded.
    A non-persistent buffer, which no checkpoint holds, is rebuilt by that method, by `reset_buffers`,
    or by making its module again from its `config`, as Hugging Face's rotary embeddings allow.

    Raises:
        ValueError: Naming each non-persistent buffer that none of these rebuilt.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    for name, _ in (item for item in named if not item[1].is_meta):
        raise ValueError(f"{name} is not on the meta device, and materializing would erase it")
    first_names = {param: name for name, param in reversed(named)}
    ties = [(name, first_names[param]) for name, param in named]
    model.to_empty(device=device)
    for name, first in (tie for tie in ties if tie[0] != tie[1]):
        _assign(model, name, model.get_parameter(first))
    for tensor in *model.parameters(), *model.buffers():
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)
    saved, lost = model.state_dict().keys(), []
    for prefix, module in reversed(list(model.named_modules())):  # children first, as when built
        names = [
            name for name, _ in module.named_buffers(prefix, recurse=False) if name not in saved
        ]
        with _gathered(module):
            lost += _reset(module, names, device)
    if lost:
        raise ValueError(
            f"these non-persistent buffers cannot be rebuilt: {', '.join(sorted(lost))}; "
            "give their modules a reset_buffers() that fills them"
        )
    return model


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> LoadedKeys:
    """Load the names that both have, and list the rest. A sharded model takes whole tensors.

    Keys that end in `_extra_state` are ignored. A wrong shape raises before anything is loaded.
    """
    model = model.module if isinstance(model, DistributedDataParallel) else model
    ours = without_extra_state(model.state_dict())
    given = without_extra_state(weights)
    keys = compare_keys(*({name: x.shape for name, x in side.items()} for side in (ours, given)))
    for name in (name for name in ours if ours[name].is_meta):
        raise ValueError(
            f"{name} is on the meta device, which keeps nothing; call materialize first"
        )
    model.load_state_dict(
        {name: _placed_like(ours[name], x) for name, x in given.items() if name in ours},
        strict=False,
    )
    return keys


def _assign(module: nn.Module, name: str, param: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, param)


@contextmanager
def _gathered(module: nn.Module) -> Iterator[None]:
    """Whole parameters for its `reset_parameters`, so that a seed gives the same weights on any mesh."""
    named = module.named_parameters() if hasattr(module, "reset_parameters") else ()
    sharded = {name: param for name, param in named if isinstance(param, DTensor)}
    for name, param in sharded.items():
        _assign(module, name, nn.Parameter(param.full_tensor()))
    yield
    for name, param in sharded.items():
        param.copy_(_placed_like(param, module.get_parameter(name).detach()))
        _assign(module, name, param)


def _reset(module: Any, transient: list[str], device: torch.device | str) -> list[str]:
    """Returns those of the non-persistent buffers whose value depends on what they held before."""
    if not transient:
        getattr(module, "reset_parameters", lambda: None)()
        return []
    attributes = [name.rpartition(".")[2] for name in transient]
    results = []
    for filler in 0, 1:
        for attribute in attributes:
            getattr(module, attribute).fill_(filler)
        _rebuild(module, attributes, device)
        results.append([getattr(module, attribute).clone() for attribute in attributes])
    return [name for name, *pair in zip(transient, *results, strict=True) if not torch.equal(*pair)]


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


def _placed_like(target: Tensor, tensor: Tensor) -> Tensor:
    if not isinstance(target, DTensor) or isinstance(tensor, DTensor):
        return tensor
    return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
