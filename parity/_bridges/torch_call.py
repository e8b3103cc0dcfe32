"""Runs a torch function's forward and backward passes on flat lists of tensors."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from parity._backends.torch_tensors import writable
from parity._bridges.borrowing import Borrower, is_large
from parity._bridges.dlpack import (
    PLAIN_VALUES,
    conjugate,
    in_jax_dtype,
    jax_dtype,
    materialized,
    numpy_dtype,
    sample,
)
from parity._bridges.generators import STATE_BYTES, generator_state, replaying_rng
from parity._bridges.linearizing import replaced
from parity._core.arrays import to_numpy
from parity._core.pytrees import OUTPUT, KeyPath, leaves, map_leaves

# The residual that the forward pass hands to the backward pass: its graph's id and two checksums of
# its results, as three float64 values, and then the generator's state.
_HEADER_BYTES = 24
RESIDUAL = jax.ShapeDtypeStruct((_HEADER_BYTES + STATE_BYTES,), np.uint8)

# There is no signal that a backward pass will never run, so only the last few graphs are kept.
_MAX_GRAPHS = 4


class _Graph(NamedTuple):
    """An autograd graph. It may read the arguments' memory, so it is valid only at these addresses."""

    addresses: list[int] | None  # None if it has its own copies, on another device
    variables: list[Tensor]
    outputs: list[Tensor]


class TorchCall:
    """A torch function with its non-tensor arguments fixed.

    Attributes:
        device: Where it computes, or None if that is wherever its arguments are.
        layout: Its result with a `ShapeDtypeStruct` for each tensor, or None until that is known.
        is_random: Whether it draws from torch's generator.
    """

    def __init__(
        self, function: Callable[[list[Tensor]], Any], x64: bool, device: torch.device | None
    ) -> None:
        self._function, self._x64, self.device = function, x64, device
        self.layout: Any = None
        self.is_random = False
        self._expected: dict[KeyPath, Any] | None = None
        self._graphs: dict[int, _Graph] = {}
        self._graph_ids = itertools.count(1)
        self._borrowers: dict[Any, Borrower] = defaultdict(Borrower)

    @property
    def is_known(self) -> bool:
        return self._expected is not None

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [x for x in (self._expected or {}).values() if isinstance(x, jax.ShapeDtypeStruct)]

    def has_side_effect(self) -> bool:
        """Return whether XLA must not drop, deduplicate or repeat the call.

        XLA treats a Python number or an empty result as a constant, and only the call can check it.
        """
        expected = (self._expected or {}).values()
        return self.is_random or any(
            x.size == 0 if isinstance(x, jax.ShapeDtypeStruct) else not isinstance(x, str)
            for x in expected
        )

    def result(self, arrays: Sequence[jax.Array]) -> Any:
        rest = iter(arrays)
        return map_leaves(
            lambda _, x: next(rest) if isinstance(x, jax.ShapeDtypeStruct) else x,
            self.layout,
            OUTPUT,
        )

    def evaluate(self, tensors: list[Tensor]) -> Any:
        with torch.enable_grad():  # the function may take gradients of its own
            return self._function(self._with_int64(tensors))

    def set_layout(self, result: Any) -> None:
        """Set `layout` from a result, whose tensors may already be `ShapeDtypeStruct`s."""
        expected = {path: self._describe(path, x) for path, x in leaves(result, OUTPUT).items()}
        self.layout = map_leaves(lambda path, _: expected[path], result, OUTPUT)
        self._expected = expected

    def forward(
        self, argnums: tuple[int, ...], is_staged: bool, tensors: list[Tensor]
    ) -> list[Tensor]:
        """Return the result's tensors, followed by the residual if any argument is differentiated."""
        tensors, are_copies = self._moved(tensors)
        state = generator_state(tensors) if argnums or not is_staged else None
        record = partial(self._record, argnums=argnums)
        variables, result = self._borrowers[bool(argnums)].run(record, tensors)
        if not is_staged and state is not None:
            self.set_layout(result)
            self.is_random = not torch.equal(state, generator_state(tensors))
        outputs = self._outputs(result)
        found = [in_jax_dtype(materialized(output), self._x64) for output in outputs]
        if not argnums or state is None:
            return found
        graph_id = next(self._graph_ids)
        addresses = None if are_copies else self._addresses(tensors)
        self._graphs[graph_id] = _Graph(addresses, variables, outputs)
        self._graphs.pop(graph_id - _MAX_GRAPHS, None)
        header = np.array([graph_id, *_checksums(outputs)]).view(np.uint8)
        return [*found, torch.cat([torch.from_numpy(header), state])]

    def backward(
        self, argnums: tuple[int, ...], used: tuple[int, ...], tensors: list[Tensor]
    ) -> list[Tensor]:
        """Compute gradients from the arguments, the cotangents of the `used` results and the residual.

        If the forward pass's graph is gone, as in a loop or for a second cotangent, it is
        recomputed.
        """
        *tensors, residual = tensors
        tensors, _ = self._moved(tensors)
        count = len(tensors) - len(used)
        graph_id, *checksums = residual[:_HEADER_BYTES].numpy(force=True).view(np.float64).tolist()
        if not graph_id:  # under `vmap`, the branch of a `cond` that a row does not take
            return [torch.zeros_like(tensors[index]) for index in argnums]
        self._borrowers[used].written |= self._borrowers[True].written

        def differentiate(given: list[Tensor]) -> list[Tensor]:
            graph = self._graphs.pop(int(graph_id), None)
            if graph and graph.addresses in (None, self._addresses(given[:count])):
                _, variables, outputs = graph
            else:
                with replaying_rng(residual[_HEADER_BYTES:], tensors):
                    variables, result = self._record(given[:count], argnums)
                outputs = [x for x in leaves(result, OUTPUT).values() if isinstance(x, Tensor)]
                _check_reproduced(outputs, checksums)
            return _gradients([outputs[index] for index in used], variables, given[count:])

        return self._borrowers[used].run(differentiate, tensors)

    def _moved(self, tensors: list[Tensor]) -> tuple[list[Tensor], bool]:
        """Return the tensors on `device`, and whether all had to be copied there."""
        if self.device is None:
            return tensors, False
        return [x.to(self.device) for x in tensors], all(x.device != self.device for x in tensors)

    def _addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Return the addresses of the arguments that the forward pass shares with JAX."""
        copied = self._borrowers[True].written
        return [x.data_ptr() for i, x in enumerate(tensors) if is_large(x) and i not in copied]

    def _record(self, tensors: list[Tensor], argnums: Sequence[int]) -> tuple[list[Tensor], Any]:
        """Run the function under autograd, and return the differentiated leaves and the result."""
        if not argnums:
            return [], self.evaluate(tensors)
        variables = [tensors[index].detach().requires_grad_() for index in argnums]
        with torch.enable_grad():
            aliases = [writable(x) if is_large(x) else x.clone() for x in variables]
            return variables, self._function(self._with_int64(replaced(tensors, argnums, aliases)))

    def _with_int64(self, tensors: list[Tensor]) -> list[Tensor]:
        """Without x64, cast JAX's default int32 to torch's default int64, which indexing needs."""
        return (
            tensors if self._x64 else [x.long() if x.dtype == torch.int32 else x for x in tensors]
        )

    def _outputs(self, result: Any) -> list[Tensor]:
        if isinstance(result, Tensor) and self._is_as_expected(result, self.layout):
            return [result]
        found, expected = leaves(result, OUTPUT), self._expected or {}
        for path in found if found.keys() == expected.keys() else found | expected:
            now, before = found.get(path), expected.get(path)
            if not self._is_as_expected(now, before):
                now = None if now is None else self._describe(path, now)
                raise ValueError(
                    f"the torch function's {path.name} is {now}, but {before} was expected. Under jit "
                    "and vmap only the values in its tensors may depend on those of its arguments"
                )
        return [found[path] for path in expected if isinstance(found[path], Tensor)]

    def _is_as_expected(self, leaf: Any, expected: Any) -> bool:
        if not isinstance(leaf, Tensor):
            return isinstance(leaf, PLAIN_VALUES) and repr(leaf) == repr(expected)
        is_array = isinstance(expected, jax.ShapeDtypeStruct)
        return is_array and (leaf.shape, self._dtype(leaf)) == (expected.shape, expected.dtype)

    def _describe(self, path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return jax.ShapeDtypeStruct(tuple(leaf.shape), self._dtype(leaf))
        if isinstance(leaf, (jax.ShapeDtypeStruct, *PLAIN_VALUES)):
            return leaf
        raise TypeError(
            f"the torch function's {path.name} is a {type(leaf).__name__}, which is neither a tensor "
            "nor a pytree; return only what you need, as with use_cache=False in transformers"
        )

    def _dtype(self, tensor: Tensor) -> np.dtype[Any]:
        return numpy_dtype(jax_dtype(tensor.dtype, self._x64))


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
    live = [(y, conjugate(x).to(y.device)) for y, x in pairs if y.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(variables)
    if live:
        roots, grad_outputs = zip(*live, strict=True)
        found = torch.autograd.grad(roots, variables, grad_outputs, allow_unused=True)
    return [
        torch.zeros_like(x) if grad is None else conjugate(materialized(grad))
        for grad, x in zip(found, variables, strict=True)
    ]
