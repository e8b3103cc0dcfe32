"""Walks and cuts the autograd graph."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # a node, and which of its outputs


def edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def leaves_above(roots: Iterable[Tensor | None], cut: Collection[Edge] = ()) -> list[Tensor]:
    """The leaves that `roots` depend on otherwise than through `cut`."""
    waiting = [edge_of(root) for root in roots if root is not None]
    seen, leaves = set(), []
    while waiting:
        edge = waiting.pop()
        if (node := edge[0]) is None or node in seen or edge in cut:
            continue
        seen.add(node)
        # The parameters inside one are not in the graph, so `autograd.grad` passes them by in silence.
        if node.name() == "CheckpointFunctionBackward":
            raise ValueError(
                "a loss passes through a reentrant checkpoint, whose parameters would get no "
                "gradient; checkpoint with use_reentrant=False"
            )
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        waiting += node.next_functions
    return leaves


@contextlib.contextmanager
def cut_at(edges: Iterable[Edge]) -> Iterator[None]:
    """A backward pass can read the gradient at these, and takes it no further."""
    with contextlib.ExitStack() as hooks:
        for node, output in edges:
            hooks.enter_context(node.register_prehook(partial(_without, output)))
        yield


def _without(output: int, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return *grads[:output], None, *grads[output + 1 :]
