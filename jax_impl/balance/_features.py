"""Several losses' gradients, compared at a trunk's outputs (Sener and Koltun, 2018)."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.balance._branches import when
from jax_impl.balance._geometry import Geometry, from_gram, magnitudes, measure
from jax_impl.balance._gradients import Vector, weighted_sum
from jax_impl.balance._objective import Gradient, Objective


class FeatureGradients:
    """The features of all micro-batches and devices count as one long vector."""

    def __init__(self, objective: Objective) -> None:
        self._heads, self._features = map(list, zip(*objective.per_loss(), strict=True))
        self._objective, self._scale = objective, objective.feature_scale()

    def geometry(self) -> Geometry:
        """Stacking and scaling them takes a third of a step, so only extreme lengths get that."""
        gram, limits = self._gram(), jnp.finfo(self._objective.dtype)
        squares = jnp.diagonal(gram)
        is_safe = (squares > limits.tiny / limits.eps**2) & (squares < limits.max)
        return when(
            (is_safe | ~jnp.array(self._objective.active)).all(),
            lambda: from_gram(gram, 1),
            lambda: measure(self._stacked(), self._objective.axis_name),
        ).with_faults_of(self._heads)

    def magnitudes(self) -> tuple[Vector, Vector]:
        return magnitudes([x for x in self._stacked() if x.size], self._objective.axis_name)

    def combined(self, factors: Vector, weights: Vector) -> Gradient:
        """With `factors` on what passes through the features, and `weights` on the rest."""
        return weighted_sum(weights, self._heads), weighted_sum(factors, self._features)

    def _gram(self) -> Float[Array, "terms terms"]:
        terms, dots = range(len(self._features)), {}
        for one, other in itertools.combinations_with_replacement(terms, 2):
            pairs = zip(self._features[one], self._features[other], strict=True)
            dots[one, other] = dots[other, one] = sum(
                jnp.vdot(a, b, precision="highest") for a, b in pairs
            )
        gram = jnp.array([[dots[one, other] for other in terms] for one in terms]) * self._scale**2
        axis_name = self._objective.axis_name
        return jnp.asarray(gram if axis_name is None else jax.lax.psum(gram, axis_name))

    def _stacked(self) -> list[Float[Array, "terms ..."]]:
        return [self._scale * jnp.stack(parts) for parts in zip(*self._features, strict=True)]
