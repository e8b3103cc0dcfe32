"""Copies weights between a torch module and a Flax one, either way."""

from typing import Any

import torch

from parity._backends.torch_tensors import to_torch
from parity._core.arrays import to_numpy
from parity._models.flax_models import FlaxModel, load_flax
from parity._models.model import Model
from parity._models.names import Rename, renamer
from parity._models.torch_model import TorchModel
from parity._models.weights import Link, link_weights


def copy_between(source: Any, target: Any, example_args: tuple[Any, ...], rename: Rename) -> Any:
    from_torch = isinstance(source, torch.nn.Module)
    if from_torch == isinstance(target, torch.nn.Module):
        raise TypeError(
            f"source is a {type(source).__name__} and target a {type(target).__name__}; "
            "exactly one must be a torch module"
        )
    flax = load_flax(target if from_torch else source)
    if example_args:
        flax.run({}, example_args)
    return (
        _copy_to_flax(source, flax, rename) if from_torch else copy_to_torch(flax, target, rename)
    )


def copy_to_torch(flax: Model, module: torch.nn.Module, rename: Rename) -> torch.nn.Module:
    tensors, links = _link(module, flax, rename)
    with torch.no_grad():
        for link in links:
            array = link.arrangement.to_left(to_numpy(flax.arrays[link.right_name]))
            tensors[link.left_name][link.rows].copy_(to_torch(array))
    return module


def _copy_to_flax(module: torch.nn.Module, flax: FlaxModel, rename: Rename) -> Any:
    tensors, links = _link(module, flax, rename)
    arrays = {
        link.right_name: link.arrangement.to_right(to_numpy(tensors[link.left_name][link.rows]))
        for link in links
    }
    return flax.assign(arrays)


def _link(
    module: torch.nn.Module, flax: Model, rename: Rename
) -> tuple[dict[str, Any], list[Link]]:
    """The module's own tensors, and their links."""
    model = TorchModel(module, None, None)
    return model.arrays, link_weights(model, flax, renamer(rename, [*model.aliases, *model.layers]))
