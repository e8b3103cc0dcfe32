"""Several losses' gradients, compared at the parameters or at the features."""

from collections.abc import Sequence
from itertools import compress

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.balance._geometry import Geometry, magnitudes, measure
from jax_impl.balance._objective import Gradient, Objective

Vector = Float[Array, "terms"]


class Gradients:
    """`marks` says which leaves of the parameters are shared. With features, those are instead."""

    def __init__(self, objective: Objective, marks: Sequence[bool]) -> None:
        each = objective.per_loss()
        self._params, self._has_features = len(marks), objective.features is not None
        if self._has_features:
            marks = [False] * len(marks) + [True] * len(each[0][1])
        self._marks = marks
        self._scale = objective.feature_scale() if self._has_features else 1
        self._axis_name = objective.axis_name if self._has_features else None
        by_term = [[*at_params, *at_features] for at_params, at_features in each]
        self._others = [list(compress(leaves, [not x for x in marks])) for leaves in by_term]
        self._rows = [jnp.stack(parts) for parts in compress(zip(*by_term, strict=True), marks)]

    def geometry(self) -> Geometry:
        rows = [self._scale * leaf for leaf in self._rows]
        return measure(rows, self._others, self._axis_name)  # type: ignore[no-any-return]

    def magnitudes(self) -> tuple[Vector, Vector]:
        """Over the features, or the shared matrices, or all shared tensors where there is no matrix."""
        filled = [self._scale * leaf for leaf in self._rows if leaf.size]
        matrices = [leaf for leaf in filled if leaf.ndim > 2 or self._has_features]
        return magnitudes(matrices or filled, self._axis_name)

    def combined(self, factors: Vector, weights: Vector) -> Gradient:
        """With `factors` where the gradients are compared, and `weights` elsewhere."""
        dtype = self._rows[0].dtype
        factors, weights = factors.astype(dtype), weights.astype(dtype)
        compared = (jnp.tensordot(factors, leaf, 1, precision="highest") for leaf in self._rows)
        others = (
            sum(weights[index] * part for index, part in enumerate(parts))
            for parts in zip(*self._others, strict=True)
        )
        leaves = [jnp.asarray(next(compared if mark else others)) for mark in self._marks]
        return leaves[: self._params], leaves[self._params :]
