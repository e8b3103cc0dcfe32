"""Runs a trunk once, and keeps its vector-Jacobian product."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jax_impl._dtypes import require_floats


class Features(NamedTuple):
    """With micro-batches, `values` are stacked. `vjp` takes a gradient from them to the parameters."""

    values: Any
    vjp: Callable[[Any], tuple[Any]]


def run_trunk(trunk: Any, params: Any, args: tuple[Any, ...], micro_batches: Any) -> Features:
    if not callable(trunk):
        raise TypeError(
            f"features is a {type(trunk).__name__}; pass the function trunk(params, *args)"
        )

    def run(params: Any) -> Any:
        if micro_batches is None:
            values = trunk(params, *args)
        else:  # Micro-batches would save no memory if each kept its activations.
            each = jax.checkpoint(lambda batch: trunk(params, batch, *args))
            values = jax.lax.map(each, micro_batches)
        require_floats("the result of features", values)
        if not jax.tree.leaves(values):
            raise TypeError("features returned no array; it must return the trunk's outputs")
        return values

    return Features(*jax.vjp(run, params))
