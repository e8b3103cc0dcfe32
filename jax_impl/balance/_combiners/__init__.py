"""From the Gram matrix of `m` gradients to the `m` coefficients of their combination.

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
    combiner: Any, geometry: Geometry, weights: Vector, now: Observation, counts: range
) -> Vector:
    """The factor on each unweighted gradient. `counts` is how many terms can be active."""
    if combiner == "sum" or not counts[-1]:
        return weights
    dtype, narrow = wide_dtype(weights, geometry.norms), geometry.cosines.dtype
    norms = weights.astype(dtype) * geometry.norms.astype(dtype)
    if not callable(combiner):
        norms /= jnp.where(norms.max() > 0, norms.max(), 1)
    # The dtype tells a combiner how much of the matrix is rounding error.
    gram = (jnp.outer(norms, norms) * geometry.cosines.astype(dtype)).astype(narrow)
    # The active terms come first. The others have no gradient, so their rows are 0.
    members, count = jnp.argsort(~now.active)[: counts[-1]], now.active.sum()
    gram = gram[jnp.ix_(members, members)]
    if callable(combiner):
        branches = [partial(_from_function, combiner, gram, size) for size in counts]
        found = jax.lax.switch(count - counts[0], branches) if counts[1:] else branches[0]()
    else:  # padded, since a branch for each count would compile the solver for each
        is_main = members == (-1 if now.main is None else now.main)
        main = jnp.where(is_main.any(), is_main.argmax(), -1)
        context = CombinerContext(now.seed, now.step, main, count, float(jnp.finfo(narrow).eps))
        found = _COMBINERS[combiner](gram, context)
    factors = jnp.zeros_like(norms).at[members].set(found.astype(dtype))
    return jnp.where(now.active, weights.astype(dtype) * factors, 0)


def _from_function(combiner: Callable[[Matrix], Any], gram: Matrix, count: int) -> Vector:
    given = jnp.asarray(combiner(gram[:count, :count]) if count else [], gram.dtype)
    check_coefficients(given.shape, count)
    return jnp.pad(given, (0, len(gram) - count))
