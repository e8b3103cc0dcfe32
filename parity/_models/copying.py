"""Copies weights between a torch module and a Flax one, either way."""

from typing import Any

import torch

from parity._backends.torch_side import to_torch
from parity._core.arrays import to_numpy
from parity._models.flax_models import load_flax
from parity._models.names import Rename, renamer
from parity._models.weights import link_weights, torch_names


def copy_between(source: Any, target: Any, example_args: tuple[Any, ...], rename: Rename) -> Any:
    from_torch = isinstance(source, torch.nn.Module)
    if from_torch == isinstance(target, torch.nn.Module):
        raise TypeError(
            f"source is a {type(source).__name__} and target a {type(target).__name__}; "
            "exactly one must be a torch module"
        )
    module, flax = (source, load_flax(target)) if from_torch else (target, load_flax(source))
    if example_args:
        flax.run({}, example_args)
    links = link_weights(module, flax, renamer(rename, torch_names(module)))
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if from_torch:
        return flax.assign(
            {
                link.flax_name: link.arrangement.to_flax(
                    to_numpy(tensors[link.torch_name][link.rows])
                )
                for link in links
            }
        )
    with torch.no_grad():
        for link in links:
            array = link.arrangement.to_torch(to_numpy(flax.arrays[link.flax_name]))
            tensors[link.torch_name][link.rows].copy_(to_torch(array))
    return target
