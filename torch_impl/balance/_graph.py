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


def upstream_leaves(roots: Iterable[Tensor | None], cut: Collection[Edge] = ()) -> list[Tensor]:
    """The leaves that `roots` depend on by paths that avoid `cut`."""
    stack = [edge_of(root) for root in roots if root is not None]
    seen, leaves = set(), []
    while stack:
        edge = stack.pop()
        if (node := edge[0]) is None or node in seen or edge in cut:
            continue
        seen.add(node)
        # Its parameters are not in the graph, so `autograd.grad` would silently skip them.
        if node.name() == "CheckpointFunctionBackward":
            raise ValueError(
                "a loss passes through a reentrant checkpoint, whose parameters would get no "
                "gradient; checkpoint with use_reentrant=False"
            )
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        stack += node.next_functions
    return leaves


@contextlib.contextmanager
def cut_at(edges: Iterable[Edge]) -> Iterator[None]:
    """Lets a backward pass read the gradient at these edges, but not propagate it further."""
    with contextlib.ExitStack() as hooks:
        for node, output in edges:
            hooks.enter_context(node.register_prehook(partial(_without, output)))
        yield


def _without(output: int, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return *grads[:output], None, *grads[output + 1 :]
