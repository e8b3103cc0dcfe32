"""The structure, shapes and plain values of a torch function's result, which JAX needs in advance."""

from collections.abc import Sequence
from typing import Any

import jax
from torch import Tensor

from parity._bridges.dlpack import PLAIN_VALUES, jax_dtype, numpy_dtype
from parity._core.pytrees import OUTPUT, KeyPath, leaves, map_leaves


class Layout:
    """A result with a `ShapeDtypeStruct` for each tensor. `result` may already have those."""

    def __init__(self, result: Any, x64: bool) -> None:
        self._x64 = x64
        self._leaves = {path: self._describe(path, x) for path, x in leaves(result, OUTPUT).items()}
        self._tree = map_leaves(lambda path, _: self._leaves[path], result, OUTPUT)
        self.shapes = [x for x in self._leaves.values() if isinstance(x, jax.ShapeDtypeStruct)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and repr(self._leaves) == repr(other._leaves)

    def __hash__(self) -> int:
        return hash(tuple(self._leaves))

    @property
    def has_constants(self) -> bool:
        """XLA treats a Python number or an empty result as a constant, and only the call can check it."""
        return any(
            x.size == 0 if isinstance(x, jax.ShapeDtypeStruct) else not isinstance(x, str)
            for x in self._leaves.values()
        )

    def filled(self, arrays: Sequence[jax.Array]) -> Any:
        rest = iter(arrays)
        return map_leaves(
            lambda _, x: next(rest) if isinstance(x, jax.ShapeDtypeStruct) else x,
            self._tree,
            OUTPUT,
        )

    def tensors(self, result: Any) -> list[Tensor]:
        """Return the tensors of a result, which must have this layout."""
        if isinstance(result, Tensor) and self._describe(OUTPUT, result) == self._tree:
            return [result]
        found = leaves(result, OUTPUT)
        for path in found | self._leaves:
            now = self._describe(path, found[path]) if path in found else None
            before = self._leaves.get(path)
            if now != before and repr(now) != repr(before):  # NaN is not equal to itself
                raise ValueError(
                    f"the torch function's {path.name} is {now}, but {before} was expected. Under jit "
                    "and vmap only the values in its tensors may depend on those of its arguments"
                )
        return [found[path] for path in self._leaves if isinstance(found[path], Tensor)]

    def _describe(self, path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            dtype = numpy_dtype(jax_dtype(leaf.dtype, self._x64))
            return jax.ShapeDtypeStruct(tuple(leaf.shape), dtype)
        if isinstance(leaf, (jax.ShapeDtypeStruct, *PLAIN_VALUES)):
            return leaf
        raise TypeError(
            f"the torch function's {path.name} is a {type(leaf).__name__}, which is neither a tensor "
            "nor a pytree; return only what you need, as with use_cache=False in transformers"
        )
