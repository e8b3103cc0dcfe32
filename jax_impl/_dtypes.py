"""Chooses the dtype to accumulate in, and checks that parameters are floats."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def wide_dtype(*arrays: Any) -> np.dtype[Any]:
    """Returns the arrays' common dtype, and at least float32. It works under strict promotion too."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *arrays)


def require_floats(argument: str, tree: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not (
            isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)
        ):
            raise TypeError(
                f"{argument}{jax.tree_util.keystr(path)} is not an array of real floats, but a "
                f"{getattr(leaf, 'dtype', type(leaf).__name__)}; pass the parameters alone. In NNX they "
                "are nnx.state(model, nnx.Param). In Equinox, take params, static = eqx.partition(model, "
                "eqx.is_inexact_array), and call eqx.combine(params, static) inside the loss function"
            )
