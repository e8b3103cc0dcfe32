"""Several losses' gradients, compared at the parameters."""

from collections.abc import Sequence
from itertools import compress

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.balance._geometry import Geometry, geometry_of, magnitudes
from jax_impl.balance._objective import Gradient, Objective

Vector = Float[Array, "terms"]


class ParameterGradients:
    """`shared_mask` says which leaves are shared."""

    def __init__(self, objective: Objective, shared_mask: Sequence[bool]) -> None:
        by_term, self._shared_mask = (
            [at_params for at_params, _ in objective.per_loss()],
            shared_mask,
        )
        self._others = [list(compress(leaves, [not x for x in shared_mask])) for leaves in by_term]
        self._rows = [
            jnp.stack(parts) for parts in compress(zip(*by_term, strict=True), shared_mask)
        ]

    def geometry(self) -> Geometry:
        return Geometry(*geometry_of(self._rows)).with_non_finite(self._others)

    def magnitudes(self) -> tuple[Vector, Vector]:
        """Covers the shared matrices. Where there is no matrix, all shared tensors count."""
        filled = [leaf for leaf in self._rows if leaf.size]
        return magnitudes([leaf for leaf in filled if leaf.ndim > 2] or filled, None)

    def combined(self, factors: Vector, weights: Vector) -> Gradient:
        """Applies `factors` to the shared parameters' gradients, and `weights` to the others'."""
        factors = factors.astype(self._rows[0].dtype)
        shared = (jnp.tensordot(factors, leaf, 1, precision="highest") for leaf in self._rows)
        others = iter(weighted_sum(weights, self._others))
        return [next(shared if is_shared else others) for is_shared in self._shared_mask], []


def weighted_sum(weights: Vector, by_term: Sequence[Sequence[Array]]) -> list[Array]:
    return [
        jnp.asarray(sum(weights[index].astype(x.dtype) * x for index, x in enumerate(parts)))
        for parts in zip(*by_term, strict=True)
    ]
