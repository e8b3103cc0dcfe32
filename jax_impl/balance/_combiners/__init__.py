"""Maps the Gram matrix of `m` gradients to the `m` coefficients of their combination.

Every rule reads only norms and cosines, so none depends on the gradients' scale.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_impl._dtypes import wide_dtype
from jax_impl.balance._combiners import _config, _mgda, _pcgrad, _protect_main, _upgrad
from jax_impl.balance._combiners._common import Matrix, Vector
from jax_impl.balance._geometry import Geometry
from twinspec.balance import CombinerContext, Observation, check_coefficients

_COMBINERS: dict[str, Callable[[Matrix, CombinerContext], Vector]] = {
    "protect_main": _protect_main.coefficients,
    "pcgrad": _pcgrad.coefficients,
    "upgrad": _upgrad.coefficients,
    "config": _config.coefficients,
    "mgda": _mgda.coefficients,
}


def combine(
    combiner: Any, geometry: Geometry, weights: Vector, current: Observation, counts: range
) -> Vector:
    """Returns the factor on each unweighted gradient. `counts` holds the possible numbers of active terms."""
    if combiner == "sum" or not counts[-1]:
        return weights
    dtype, gradient_dtype = wide_dtype(weights, geometry.norms), geometry.cosines.dtype
    norms = weights.astype(dtype) * geometry.norms.astype(dtype)
    if not callable(combiner):
        norms /= jnp.where(norms.max() > 0, norms.max(), 1)
    # The dtype tells a combiner how much of the matrix is rounding error.
    gram = (jnp.outer(norms, norms) * geometry.cosines.astype(dtype)).astype(gradient_dtype)
    # The active terms come first. The others have no gradient, so their rows are 0.
    order, count = jnp.argsort(~current.active)[: counts[-1]], current.active.sum()
    gram = gram[jnp.ix_(order, order)]
    if callable(combiner):
        branches = [partial(_from_function, combiner, gram, size) for size in counts]
        result = jax.lax.switch(count - counts[0], branches) if counts[1:] else branches[0]()
    else:  # padded, since a branch for each count would compile the solver for each
        is_main = order == (-1 if current.main is None else current.main)
        main = jnp.where(is_main.any(), is_main.argmax(), -1)
        context = CombinerContext(
            current.seed, current.step, main, count, float(jnp.finfo(gradient_dtype).eps)
        )
        result = _COMBINERS[combiner](gram, context)
    factors = jnp.zeros_like(norms).at[order].set(result.astype(dtype))
    return jnp.where(current.active, weights.astype(dtype) * factors, 0)


def _from_function(combiner: Callable[[Matrix], Any], gram: Matrix, count: int) -> Vector:
    given = jnp.asarray(combiner(gram[:count, :count]) if count else [], gram.dtype)
    check_coefficients(given.shape, count)
    return jnp.pad(given, (0, len(gram) - count))
