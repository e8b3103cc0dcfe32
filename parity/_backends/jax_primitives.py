"""JAX's primitives as functions of NumPy arrays.

The most common ones are written in NumPy, which needs no compilation and returns real views.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from parity._core.arrays import Array, view_of
from parity._core.program import Kind

_MOVES = {"concatenate", "stack", "gather", "select_n", "pad", "dynamic_update_slice", "tile"}
_MOVES |= {"max", "min", "neg", "clamp", "scatter", "reduce_max", "sort", "top_k"}


def _reshape(x: Array, *, new_sizes: Any, dimensions: Any, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _broadcast(x: Array, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape == tuple(shape) else np.broadcast_to(x, shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return view_of(x, map(slice, start_indices, limit_indices, strides or [1] * x.ndim))


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Any) -> Array:
    spans = zip(starts, x.shape, slice_sizes, strict=True)
    clipped = [(min(max(int(start), 0), whole - size), size) for start, whole, size in spans]
    return view_of(x, (slice(start, start + size) for start, size in clipped))


def _dot(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (contracted_a, contracted_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.ndim) if axis not in (*contracted_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*contracted_b, *batch_b)]

    def grouped(x: Array, *groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    product = grouped(a, batch_a, free_a, contracted_a) @ grouped(b, batch_b, contracted_b, free_b)
    shape = [a.shape[axis] for axis in (*batch_a, *free_a)] + [b.shape[axis] for axis in free_b]
    return np.reshape(product, shape)


def _without_params(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


_VIEWS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, axis: np.unstack(x, axis=axis),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype, copy=False),
    **dict.fromkeys(
        ("device_put", "optimization_barrier"), _without_params(lambda *arrays: arrays)
    ),
    **dict.fromkeys(
        ("copy", "stage", "name", "stop_gradient", "sharding_constraint", "reshard", "pvary"),
        _without_params(lambda x: x),
    ),
}
_UFUNCS = {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply}
_UFUNCS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UFUNCS |= {"eq": np.equal, "ne": np.not_equal, "max": np.maximum, "min": np.minimum}
_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: _without_params(ufunc) for name, ufunc in _UFUNCS.items()},
    **{
        n: _without_params(getattr(np, n))
        for n in ("exp", "log", "tanh", "sqrt", "square", "sin", "cos")
    },
    "neg": _without_params(np.negative),
    "rsqrt": _without_params(lambda x: 1 / np.sqrt(x)),
    "logistic": _without_params(lambda x: 1 / (1 + np.exp(-x))),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes), x.dtype),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "dot_general": _dot,
}


def kind_of(name: str) -> Kind:
    if name == "stop_gradient":
        return "cut"
    return "view" if name in _VIEWS else "move" if name in _MOVES else "arithmetic"


def numpy_function(equation: Any, x64: bool) -> Callable[..., Sequence[Any]]:
    """The equation as a function of NumPy arrays. `x64` says if it was traced with 64-bit types."""
    name, dtypes = equation.primitive.name, [v.aval.dtype for v in equation.outvars]
    every = [*dtypes, *(v.aval.dtype for v in equation.invars)]
    is_native = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in every)
    function = _VIEWS.get(name) or _OTHERS.get(name)
    if name == "div" and is_native and dtypes[0].kind == "f":
        function = np.divide
    if function is None or not is_native:
        return partial(_bind, equation, x64)

    def compute(*arrays: Array) -> list[Array]:
        result = function(*arrays, **equation.params)
        results = result if equation.primitive.multiple_results else [result]
        return [np.asarray(x, dtype) for x, dtype in zip(results, dtypes, strict=True)]

    return compute


def on_host(value: Any, dtype: Any = None) -> Any:
    """Convert to NumPy, except for random keys, which stay JAX arrays."""
    is_key = jax.numpy.issubdtype(getattr(value, "dtype", bool), jax.dtypes.extended)
    return value if is_key else np.asarray(value, dtype)


def _bind(equation: Any, x64: bool, *arrays: Any) -> list[Any]:
    params = {name: None if name.endswith("sharding") else x for name, x in equation.params.items()}
    with jax.enable_x64(x64), jax.default_matmul_precision("highest"), jax.set_mesh(None):
        result = equation.primitive.bind(*arrays, **params)
    return list(map(on_host, result if equation.primitive.multiple_results else [result]))
