"""Several losses' gradients, compared at a trunk's outputs (Sener and Koltun, 2018)."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.balance._branches import cond
from jax_impl.balance._geometry import Geometry, from_gram, magnitudes
from jax_impl.balance._gradients import Vector, weighted_sum
from jax_impl.balance._objective import Gradient, Objective


class FeatureGradients:
    """The features of all micro-batches and devices count as one long vector."""

    def __init__(self, objective: Objective) -> None:
        self._heads, self._features = map(list, zip(*objective.per_loss(), strict=True))
        self._objective, self._scale = objective, objective.feature_scale()

    def geometry(self) -> Geometry:
        """Rescaling the gradients costs a third of a step, so it is done only for extreme norms."""
        gram, limits = self._gram(), jnp.finfo(self._objective.dtype)
        squares = jnp.diagonal(gram)
        is_safe = (squares > limits.tiny / limits.eps**2) & (squares < limits.max)
        geometry = cond(
            (is_safe | ~jnp.array(self._objective.active)).all(),
            lambda: from_gram(gram, self._scale),
            self._scaled_geometry,
        )
        return geometry.with_non_finite(self._heads)

    def magnitudes(self) -> tuple[Vector, Vector]:
        return magnitudes([x for x in self._stacked() if x.size], self._objective.axis_name)

    def combined(self, factors: Vector, weights: Vector) -> Gradient:
        """Applies `factors` to the gradients at the features, and `weights` to the heads' gradients."""
        return weighted_sum(weights, self._heads), weighted_sum(factors, self._features)

    def _gram(self) -> Float[Array, "terms terms"]:
        terms, dots = range(len(self._features)), {}
        for one, other in itertools.combinations_with_replacement(terms, 2):
            dots[one, other] = dots[other, one] = _dot(self._features[one], self._features[other])
        return self._psum(jnp.array([[dots[one, other] for other in terms] for one in terms]))

    def _scaled_geometry(self) -> Geometry:
        """Takes one pair at a time, since XLA reserves a branch's memory even if it is not taken."""
        count, axis_name = len(self._features), self._objective.axis_name

        def select(term: Array) -> list[Array]:
            return [jax.lax.select_n(term, *parts) for parts in zip(*self._features, strict=True)]

        def max_abs_of(term: Array) -> Array:
            return jnp.stack([abs(leaf).max(initial=0) for leaf in select(term)]).max()

        max_abs = jax.lax.map(max_abs_of, jnp.arange(count))
        max_abs = max_abs if axis_name is None else jax.lax.pmax(max_abs, axis_name)
        divisors = jnp.where(max_abs > 0, max_abs, 1)

        def dot(pair: Array) -> Array:
            return _dot(*([leaf / divisors[term] for leaf in select(term)] for term in pair))

        dots = jax.lax.map(dot, jnp.indices((count, count)).reshape(2, -1).T)
        return from_gram(self._psum(dots.reshape(count, count)), self._scale * max_abs)

    def _psum(self, gram: Float[Array, "terms terms"]) -> Float[Array, "terms terms"]:
        axis_name = self._objective.axis_name
        return jnp.asarray(gram if axis_name is None else jax.lax.psum(gram, axis_name))

    def _stacked(self) -> list[Float[Array, "terms ..."]]:
        return [self._scale * jnp.stack(parts) for parts in zip(*self._features, strict=True)]


def _dot(one: list[Array], other: list[Array]) -> Float[Array, ""]:
    pairs = zip(one, other, strict=True)
    return jnp.asarray(sum(jnp.vdot(a, b, precision="highest") for a, b in pairs))
