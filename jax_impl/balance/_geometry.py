"""What the weightings and combiners need to know of the gradients: a few numbers for each."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Rows = Sequence[Float[Array, "terms ..."]]


class Geometry(NamedTuple):
    """Over the shared parameters. A norm is infinite if any part of that gradient is not finite."""

    norms: Float[Array, "terms"]
    cosines: Float[Array, "terms terms"]


@partial(jax.jit, static_argnums=1)
def measure(rows: Rows, marks: tuple[bool, ...]) -> Geometry:
    """Each gradient is first divided by its largest element, since its square may not fit float32."""
    shared = [leaf for leaf, mark in zip(rows, marks, strict=True) if mark]
    peaks = _peaks(shared)
    divisors = jnp.where(peaks > 0, peaks, 1)
    gram = reduce(jnp.add, [_gram(jax.vmap(jnp.divide)(leaf, divisors)) for leaf in shared])
    lengths = jnp.sqrt(jnp.diagonal(gram))
    finite = jnp.isfinite(lengths)
    for leaf in (leaf for leaf, mark in zip(rows, marks, strict=True) if not mark):
        finite &= jax.vmap(lambda grad: jnp.isfinite(grad).all())(leaf)
    safe = jnp.where(lengths > 0, lengths, 1)
    return Geometry(jnp.where(finite, peaks * lengths, jnp.inf), gram / jnp.outer(safe, safe))


def magnitudes(
    rows: Rows, marks: tuple[bool, ...]
) -> tuple[Float[Array, "terms"], Float[Array, "terms"]]:
    """`max|g|`, and the mean of each tensor's `mean|g|`, over the shared matrices.

    Where there is no matrix, all shared tensors count.
    """
    shared = [leaf for leaf, mark in zip(rows, marks, strict=True) if mark and leaf.size]
    chosen = [leaf for leaf in shared if leaf.ndim > 2] or shared
    means = jnp.stack([jax.vmap(jnp.mean)(abs(leaf)) for leaf in chosen])
    return _peaks(chosen), means.mean(axis=0)


def all_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _peaks(rows: Rows) -> Float[Array, "terms"]:
    return reduce(jnp.maximum, [jax.vmap(partial(jnp.max, initial=0))(abs(leaf)) for leaf in rows])


def _gram(leaf: Float[Array, "terms ..."]) -> Float[Array, "terms terms"]:
    axes = list(range(1, leaf.ndim))
    return jnp.tensordot(leaf, leaf, (axes, axes), precision="highest")
