"""What the weightings and combiners need to know of the gradients: a few numbers for each."""

from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Rows = Sequence[Float[Array, "terms ..."]]


class Geometry(NamedTuple):
    """Where the gradients are compared. A norm is infinite if any part of that gradient is not finite."""

    norms: Float[Array, "terms"]
    cosines: Float[Array, "terms terms"]

    def with_faults_of(self, others: Sequence[Any]) -> "Geometry":
        """`others` holds, for each term, the leaves that are not compared."""
        finite = jnp.stack([all_finite(leaves) for leaves in others])
        return self._replace(norms=jnp.where(finite, self.norms, jnp.inf))


@jax.jit
def measure(rows: Rows) -> Geometry:
    """Each gradient is first divided by its largest element, since its square may not fit float32."""
    peaks = _peaks(rows)
    divisors = jnp.where(peaks > 0, peaks, 1)
    gram = reduce(jnp.add, [_gram(jax.vmap(jnp.divide)(leaf, divisors)) for leaf in rows])
    return from_gram(gram, peaks)


def from_gram(gram: Float[Array, "terms terms"], divisors: Any) -> Geometry:
    """The matrix is of the gradients over their `divisors`."""
    lengths = jnp.sqrt(jnp.diagonal(gram))
    safe = jnp.where(lengths > 0, lengths, 1)
    norms = jnp.where(jnp.isfinite(lengths), divisors * lengths, jnp.inf)
    return Geometry(norms, gram / jnp.outer(safe, safe))


def magnitudes(
    rows: Rows, axis_name: Hashable | None
) -> tuple[Float[Array, "terms"], Float[Array, "terms"]]:
    """`max|g|`, and the mean of each tensor's `mean|g|`."""
    means = jnp.stack([jax.vmap(jnp.mean)(abs(leaf)) for leaf in rows]).mean(axis=0)
    peaks = _peaks(rows)
    if axis_name is None:
        return peaks, means
    return jax.lax.pmax(peaks, axis_name), jax.lax.pmean(means, axis_name)


def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def _peaks(rows: Rows) -> Float[Array, "terms"]:
    return reduce(jnp.maximum, [jax.vmap(partial(jnp.max, initial=0))(abs(x)) for x in rows])


def _gram(leaf: Float[Array, "terms ..."]) -> Float[Array, "terms terms"]:
    axes = list(range(1, leaf.ndim))
    return jnp.tensordot(leaf, leaf, (axes, axes), precision="highest")
