"""One balanced step, from each loss's own gradient or from that of their weighted sum."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jax_impl.balance._branches import cond, is_traced
from jax_impl.balance._combiners import combine
from jax_impl.balance._features import FeatureGradients
from jax_impl.balance._geometry import Geometry, all_finite
from jax_impl.balance._gradients import ParameterGradients
from jax_impl.balance._objective import Objective
from jax_impl.balance._weightings import update_weights
from twinspec.balance import BalancerState, Observation, Weighting


class Outcome(NamedTuple):
    """`state` holds the step's weights, and `gradient` is a tree like the parameters."""

    gradient: Any
    state: BalancerState
    geometry: Geometry
    finite: Bool[Array, ""]


class Step(NamedTuple):
    """`shared_mask` says which leaves of the parameters are shared."""

    weighting: Weighting
    combiner: Any
    state: BalancerState
    current: Observation
    objective: Objective
    shared_mask: Sequence[bool]

    def reads_gradients(self) -> Any:
        return self.combiner != "sum" or self.weighting.reads_gradients(self.current.step)

    def resolve(self, diagnostics: Any) -> Outcome:
        return cond(self.reads_gradients(), self._per_loss, partial(self._summed, diagnostics))

    def _gradients(self) -> ParameterGradients | FeatureGradients:
        if self.objective.features:
            return FeatureGradients(self.objective)
        return ParameterGradients(self.objective, self.shared_mask)

    def _per_loss(self) -> Outcome:
        gradients, dtype = self._gradients(), self.current.base.dtype
        geometry = gradients.geometry()
        current = self.current._replace(norms=geometry.norms.astype(dtype))
        if self.weighting.reads_magnitudes:
            max_abs, means = (x.astype(dtype) for x in gradients.magnitudes())
            current = current._replace(max_abs=max_abs, means=means)
        new_state = update_weights(self.weighting, self.state, current)
        active = self.objective.active
        always_active = sum(bool(on) for on in active if not is_traced(on))
        counts = range(always_active, always_active + sum(map(is_traced, active)) + 1)
        factors = combine(self.combiner, geometry, new_state.weights, current, counts)
        gradient = self.objective.as_params(gradients.combined(factors, new_state.weights))
        return Outcome(
            gradient, new_state, geometry, all_finite((geometry.norms, factors, gradient))
        )

    def _summed(self, diagnostics: Any) -> Outcome:
        """Also computes each loss's gradient for diagnostics, or to name one that is not finite."""
        new_state = update_weights(self.weighting, self.state, self.current)
        gradient = self.objective.as_params(self.objective.summed(new_state.weights))
        finite = all_finite(gradient)
        unknown = jnp.full((len(new_state.weights),) * 2, jnp.nan, self.objective.dtype)

        def per_loss_geometry() -> Geometry:
            if diagnostics is False and is_traced(finite) and not self.objective.features:
                # XLA reserves this branch's memory in every step, so it only finds the failing term.
                return Geometry(
                    jnp.where(self.objective.finite_terms(), unknown[0], jnp.inf), unknown
                )
            return self._gradients().geometry()

        geometry = cond(
            diagnostics is True or diagnostics | ~finite,
            per_loss_geometry,
            lambda: Geometry(unknown[0], unknown),
        )
        return Outcome(gradient, new_state, geometry, finite)
