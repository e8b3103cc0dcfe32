"""One balanced step, by either route: the gradients apart, or only their weighted sum."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.balance import _combiners
from jax_impl.balance._branches import is_traced, when
from jax_impl.balance._draws import padded_orders, visiting_orders
from jax_impl.balance._geometry import Geometry, all_finite, magnitudes, measure
from jax_impl.balance._parameters import Objective
from jax_impl.balance._weightings import Evidence, Vector, weigh
from twinspec.balance import BalancerState, Recipe, check_coefficients


class Outcome(NamedTuple):
    gradient: list[Array]
    weights: Vector
    carried: Vector
    geometry: Geometry
    finite: Array


class Step(NamedTuple):
    """`active` holds a bool, or a traced one, for each term; `marks` says which leaves are shared."""

    recipe: Recipe
    state: BalancerState
    now: Evidence
    objective: Objective
    active: Sequence[Any]
    marks: tuple[bool, ...]

    def apart(self) -> Outcome:
        rows = self.objective.apart()
        geometry = measure(rows, self.marks)
        now = self.now._replace(norms=geometry.norms)
        if self.recipe.weighting.reads_magnitudes:
            peaks, means = magnitudes(rows, self.marks)
            now = now._replace(peaks=peaks, means=means)
        weights, carried = weigh(self.recipe.weighting, self.state, now)
        dtype = wide_dtype(weights, geometry.norms)
        scales = weights.astype(dtype)
        coefficients = self._coefficients(scales * geometry.norms.astype(dtype), geometry.cosines)
        factors = scales * coefficients.astype(dtype)
        gradient = [
            jnp.tensordot(
                (factors if mark else weights).astype(leaf.dtype), leaf, 1, precision="highest"
            )
            for leaf, mark in zip(rows, self.marks, strict=True)
        ]
        finite = jnp.isfinite(geometry.norms).all() & jnp.isfinite(factors).all()
        return Outcome(gradient, weights, carried, geometry, finite)

    def together(self, diagnostics: Any) -> Outcome:
        """The gradients are taken apart as well for diagnostics, or to name one that is not finite."""
        weights, carried = weigh(self.recipe.weighting, self.state, self.now)
        gradient = self.objective.together(weights)
        finite = all_finite(gradient)
        unknown = jnp.full((len(weights),) * 2, jnp.nan, self.objective.dtype)
        geometry = when(
            diagnostics is True or diagnostics | ~finite,
            lambda: measure(self.objective.apart(), self.marks),
            lambda: Geometry(unknown[0], unknown),
        )
        return Outcome(gradient, weights, carried, geometry, finite)

    def _coefficients(self, norms: Vector, cosines: Float[Array, "terms terms"]) -> Vector:
        """The combiner sees the active terms alone, however many those are at this step."""
        if self.recipe.combiner == "sum":
            return jnp.ones_like(norms)
        if not callable(self.recipe.combiner):
            norms /= jnp.where(norms.max() > 0, norms.max(), 1)
        # The dtype tells a combiner how much of the matrix is rounding error.
        gram = (jnp.outer(norms, norms) * cosines.astype(norms.dtype)).astype(cosines.dtype)
        certain = sum(bool(on) for on in self.active if not is_traced(on))
        counts = range(certain, certain + sum(map(is_traced, self.active)) + 1)
        branches = [partial(self._among_active, gram, count) for count in counts]
        if len(branches) == 1:
            return branches[0]()
        if not callable(self.recipe.combiner):
            return self._among_padded(gram)
        return jax.lax.switch((self.now.base > 0).sum() - certain, branches)  # type: ignore[no-any-return]

    def _among_padded(self, gram: Float[Array, "terms terms"]) -> Vector:
        """For a count that is traced. A branch for each count would compile the solver for each."""
        recipe, size = self.recipe, len(gram)
        count = (self.now.base > 0).sum()
        members, is_active = jnp.argsort(self.now.base <= 0), jnp.arange(size) < count
        gram = jnp.where(is_active[:, None] & is_active[None], gram[jnp.ix_(members, members)], 0)
        if recipe.combiner == "protect_main":
            found = _combiners.protect_main(gram, (members == recipe.main).argmax())
        elif recipe.combiner == "pcgrad":
            found = _combiners.pcgrad(gram, padded_orders(recipe.seed, self.now.step, count, size))
        elif recipe.combiner == "upgrad":  # a mean over the active ones
            found = _combiners.upgrad(gram) * size / jnp.maximum(count, 1).astype(gram.dtype)
        elif recipe.combiner == "mgda":  # a gradient of 0 would be the shortest, so these are long
            found = _combiners.mgda(
                gram + jnp.diag(jnp.where(is_active, 0, 1e30).astype(gram.dtype))
            )
        else:
            found = _combiners.config(gram)
        found = jnp.where(is_active, found, 0).astype(self.now.base.dtype)
        return jnp.zeros_like(found).at[members].set(found)

    def _among_active(self, gram: Float[Array, "terms terms"], count: int) -> Vector:
        recipe, everyone = self.recipe, jnp.zeros_like(self.now.base)
        if count == 0:
            return everyone
        members = jnp.flatnonzero(self.now.base, size=count)
        gram = gram[jnp.ix_(members, members)]
        if callable(recipe.combiner):
            found = jnp.asarray(recipe.combiner(gram))
            check_coefficients(found.shape, count)
        elif recipe.combiner == "protect_main":
            is_main = members == recipe.main
            found = jnp.where(is_main.any(), _combiners.protect_main(gram, is_main.argmax()), 1)
        elif recipe.combiner == "pcgrad":
            found = _combiners.pcgrad(gram, visiting_orders(recipe.seed, self.now.step, count))
        else:
            found = getattr(_combiners, recipe.combiner)(gram)
        return everyone.at[members].set(found.astype(everyone.dtype))
