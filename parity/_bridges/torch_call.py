"""Runs a torch function's forward and backward passes on flat lists of tensors.

The tensors that these get are views of JAX's memory. The function only ever sees copies of them.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn

from parity._backends.torch_tensors import writable
from parity._bridges.dlpack import conjugate, in_jax_dtype, main_device, materialized, sample
from parity._bridges.effects import STATE_BYTES, DrawDetector, Effects, keeping_buffers, replaying
from parity._bridges.layout import Layout
from parity._bridges.linearizing import replaced
from parity._core.arrays import to_numpy
from parity._core.pytrees import OUTPUT, leaves

# The residual that the forward pass hands to the backward pass: its graph's id, whether it drew random
# numbers, and two checksums of its results, as four float64 values; and then the generator's state.
_HEADER_BYTES = 32
RESIDUAL = jax.ShapeDtypeStruct((_HEADER_BYTES + STATE_BYTES,), np.uint8)

# There is no signal that a backward pass will never run, so only the last few graphs are kept.
_MAX_GRAPHS = 4


class Captured(NamedTuple):
    """The modules that a function uses, and its device. With None, that is its arguments' device."""

    modules: Sequence[nn.Module]
    device: torch.device | None


class Forward(NamedTuple):
    """`tensors` are the result's, followed by the residual if any argument is differentiated."""

    tensors: list[Tensor]
    layout: Layout
    has_effects: bool


class TorchCall:
    """A torch function with its non-tensor arguments fixed."""

    def __init__(
        self, function: Callable[[list[Tensor]], Any], x64: bool, captured: Captured
    ) -> None:
        self._function, self._x64, self.captured = function, x64, captured
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        self._graph_ids = itertools.count(1)

    def forward(
        self, argnums: tuple[int, ...], layout: Layout | None, tensors: Sequence[Tensor]
    ) -> Forward:
        """Run the function. If `layout` is given, its result must have that."""
        effects = Effects(self.captured.modules, self._device(tensors))
        variables, result = self.run(tensors, argnums)
        layout, has_drawn = layout or Layout(result, self._x64), effects.has_drawn()
        outputs = layout.tensors(result)
        found = [in_jax_dtype(materialized(output), self._x64) for output in outputs]
        if argnums:
            graph_id = next(self._graph_ids)
            self._graphs[graph_id] = variables, outputs
            self._graphs.pop(graph_id - _MAX_GRAPHS, None)
            header = np.array([graph_id, has_drawn, *_checksums(outputs)]).view(np.uint8)
            found.append(torch.cat([torch.from_numpy(header), effects.state]))
        return Forward(found, layout, has_drawn or effects.has_updated())

    def require_no_effects(self, tensors: Sequence[Tensor]) -> None:
        """For a call that seemed to have some, although XLA was told that it has none."""
        with keeping_buffers(self.captured.modules), DrawDetector() as detector:
            effects = Effects(self.captured.modules, self._device(tensors))
            self.run(tensors)
            if detector.may_draw or effects.has_updated():
                raise RuntimeError(
                    "the torch function draws random numbers or updates a buffer, which it did not do "
                    "when JAX traced it. After train(), jit it again; or pass result_shapes"
                )

    def backward(
        self, argnums: tuple[int, ...], used: tuple[int, ...], tensors: list[Tensor]
    ) -> list[Tensor]:
        """Compute gradients from the arguments, the cotangents of the `used` results and the residual.

        If the forward pass's graph is gone, as in a loop or for a second cotangent, it is
        recomputed.
        """
        *tensors, residual = tensors
        arguments, cotangents = tensors[: -len(used)], tensors[-len(used) :]
        header = residual[:_HEADER_BYTES].numpy(force=True).view(np.float64).tolist()
        graph_id, has_drawn, *checksums = header
        if not graph_id:  # under `vmap`, the branch of a `cond` that a row does not take
            return [torch.zeros_like(arguments[index]) for index in argnums]
        if graph := self._graphs.pop(int(graph_id), None):
            variables, outputs = graph
        else:
            draws = replaying(residual[_HEADER_BYTES:], self._device(arguments))
            with draws if has_drawn else nullcontext(), keeping_buffers(self.captured.modules):
                variables, result = self.run(arguments, argnums)
            outputs = [x for x in leaves(result, OUTPUT).values() if isinstance(x, Tensor)]
            _check_reproduced(outputs, checksums)
        return _gradients([outputs[index] for index in used], variables, cotangents)

    def run(
        self, tensors: Sequence[Tensor], argnums: Sequence[int] = ()
    ) -> tuple[list[Tensor], Any]:
        """Call the function on copies, and return the differentiated leaves and the result."""
        copies = [self._copy(tensor) for tensor in tensors]
        variables = [copies[index].requires_grad_() for index in argnums]
        with torch.enable_grad():  # the function may also take gradients of its own
            return variables, self._function(
                replaced(copies, argnums, list(map(writable, variables)))
            )

    def _device(self, tensors: Sequence[Tensor]) -> torch.device:
        return self.captured.device or main_device(tensors)

    def _copy(self, tensor: Tensor) -> Tensor:
        """Without x64, JAX's default int32 becomes torch's default int64, which indexing needs."""
        dtype = torch.int64 if tensor.dtype == torch.int32 and not self._x64 else tensor.dtype
        return tensor.to(None if tensor.is_meta else self.captured.device, dtype, copy=True)


def _checksums(outputs: Sequence[Tensor]) -> tuple[float, float]:
    """Return the sum and the absolute sum of a sample of the differentiable results."""
    samples = [to_numpy(sample(materialized(x)), copy=False) for x in outputs if x.requires_grad]
    values = np.concatenate([np.zeros(0), *(x.real.astype(float) for x in samples)])
    values = values[np.isfinite(values)]
    return values.sum(), np.abs(values).sum()


def _check_reproduced(outputs: Sequence[Tensor], checksums: Sequence[float]) -> None:
    eps = max((torch.finfo(x.dtype).eps for x in outputs if x.requires_grad), default=0)
    tolerance = min(64 * eps, 1e-2) * checksums[1]
    if not np.allclose(_checksums(outputs), checksums, rtol=0, atol=tolerance):
        raise RuntimeError(
            "the backward pass had to run the torch function again, and got other results. It must "
            "depend on nothing but its arguments and torch's generator, which no other thread may use"
        )


def _gradients(
    outputs: list[Tensor], variables: list[Tensor], cotangents: list[Tensor]
) -> list[Tensor]:
    pairs = zip(outputs, cotangents, strict=True)
    live = [(y, conjugate(x).to(y.device, copy=True)) for y, x in pairs if y.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(variables)
    if live:
        roots, grad_outputs = zip(*live, strict=True)
        found = torch.autograd.grad(roots, variables, grad_outputs, allow_unused=True)
    return [
        torch.zeros_like(x) if grad is None else conjugate(materialized(grad))
        for grad, x in zip(found, variables, strict=True)
    ]
