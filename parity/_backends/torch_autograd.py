"""Takes the gradients of a torch run, and finds the hand-written backward passes in its graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from parity._backends.torch_tensors import with_strides
from parity._core.pytrees import KeyPath

REENTRANT = "CheckpointFunctionBackward"

Tensors = Mapping[KeyPath, Tensor]


def custom_backwards(results: Mapping[KeyPath, Any]) -> set[str]:
    """Their names. One may overwrite its saved tensors, as fused kernels do to save memory."""
    pending = [getattr(leaf, "grad_fn", None) for leaf in results.values()]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    names = {type(node).__name__ for node in seen if isinstance(node, BackwardCFunction)}
    return names - {"_WritableBackward"}


def gradients_of(
    results: Mapping[KeyPath, Any], variables: Tensors, seeds: Tensors, *, create_graph: bool
) -> dict[KeyPath, Tensor]:
    differentiable = [path for path in seeds if getattr(results[path], "requires_grad", False)]
    gradients: Any = [None] * len(variables)
    # Given edges and no tensors, autograd leaves a function mode on for the backward pass.
    edges: Any = [get_gradient_edge(results[path]) for path in differentiable]
    upstream = [_as_upstream(seeds[path], results[path]) for path in differentiable]
    if REENTRANT in custom_backwards(results) and not create_graph:
        # A reentrant checkpoint gives its gradients only through `.grad`.
        torch.autograd.backward(edges, upstream, retain_graph=True)
        gradients = [tensor.grad for tensor in variables.values()]
    elif differentiable:
        sources: Any = [get_gradient_edge(tensor) for tensor in variables.values()]
        gradients = torch.autograd.grad(
            edges,
            sources,
            upstream,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
    return {
        path: torch.zeros_like(tensor) if gradient is None else gradient
        for (path, tensor), gradient in zip(variables.items(), gradients, strict=True)
    }


def _as_upstream(seed: Tensor, output: Tensor) -> Tensor:
    """A cast would close the gaps that show whether a backward pass reads the strides."""
    moved = seed.to(output.device, output.dtype)
    is_kept = seed.requires_grad or moved.stride() == seed.stride()
    return moved if is_kept else with_strides(moved, seed.stride())
