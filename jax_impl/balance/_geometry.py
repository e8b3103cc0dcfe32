"""The norms, cosines and magnitudes of the gradients, which the weightings and combiners use."""

from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Rows = Sequence[Float[Array, "terms ..."]]


class Geometry(NamedTuple):
    """The gradients' norms and cosines. A norm is infinite if any part of that gradient is not finite."""

    norms: Float[Array, "terms"]
    cosines: Float[Array, "terms terms"]

    def with_non_finite(self, others: Sequence[Any]) -> "Geometry":
        """`others` holds, for each term, the leaves that are not compared."""
        finite = jnp.stack([all_finite(leaves) for leaves in others])
        return self._replace(norms=jnp.where(finite, self.norms, jnp.inf))


@jax.jit
def geometry_of(rows: Rows) -> Geometry:
    """Each gradient is first divided by its largest element, since its square may not fit float32."""
    max_abs = _max_abs(rows)
    divisors = jnp.where(max_abs > 0, max_abs, 1)
    gram = reduce(jnp.add, [_gram(jax.vmap(jnp.divide)(leaf, divisors)) for leaf in rows])
    return from_gram(gram, max_abs)


def from_gram(gram: Float[Array, "terms terms"], divisors: Any) -> Geometry:
    """`gram` is that of the gradients after each was divided by its entry of `divisors`."""
    lengths = jnp.sqrt(jnp.diagonal(gram))
    safe = jnp.where(lengths > 0, lengths, 1)
    norms = jnp.where(jnp.isfinite(lengths), divisors * lengths, jnp.inf)
    return Geometry(norms, gram / jnp.outer(safe, safe))


def magnitudes(
    rows: Rows, axis_name: Hashable | None
) -> tuple[Float[Array, "terms"], Float[Array, "terms"]]:
    """`max|g|`, and the mean of each tensor's `mean|g|`."""
    means = jnp.stack([jax.vmap(jnp.mean)(abs(leaf)) for leaf in rows]).mean(axis=0)
    max_abs = _max_abs(rows)
    if axis_name is None:
        return max_abs, means
    return jax.lax.pmax(max_abs, axis_name), jax.lax.pmean(means, axis_name)


def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def _max_abs(rows: Rows) -> Float[Array, "terms"]:
    return reduce(jnp.maximum, [jax.vmap(partial(jnp.max, initial=0))(abs(x)) for x in rows])


def _gram(leaf: Float[Array, "terms ..."]) -> Float[Array, "terms terms"]:
    axes = list(range(1, leaf.ndim))
    return jnp.tensordot(leaf, leaf, (axes, axes), precision="highest")
