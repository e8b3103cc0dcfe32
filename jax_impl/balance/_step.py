"""One balanced step, from each loss's own gradient or from that of their weighted sum."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jax_impl.balance._branches import is_traced, when
from jax_impl.balance._combiners import combine
from jax_impl.balance._features import FeatureGradients
from jax_impl.balance._geometry import Geometry, all_finite
from jax_impl.balance._gradients import ParameterGradients
from jax_impl.balance._objective import Objective
from jax_impl.balance._weightings import weigh
from twinspec.balance import BalancerState, Observation, Weighting


class Outcome(NamedTuple):
    """`state` holds the step's weights, and `gradient` is a tree like the parameters."""

    gradient: Any
    state: BalancerState
    geometry: Geometry
    finite: Bool[Array, ""]


class Step(NamedTuple):
    """`marks` says which leaves of the parameters are shared."""

    weighting: Weighting
    combiner: Any
    state: BalancerState
    now: Observation
    objective: Objective
    marks: Sequence[bool]

    def reads_gradients(self) -> Any:
        return self.combiner != "sum" or self.weighting.reads_gradients(self.now.step)

    def resolve(self, diagnostics: Any) -> Outcome:
        return when(self.reads_gradients(), self._per_loss, partial(self._summed, diagnostics))

    def _gradients(self) -> ParameterGradients | FeatureGradients:
        if self.objective.features:
            return FeatureGradients(self.objective)
        return ParameterGradients(self.objective, self.marks)

    def _per_loss(self) -> Outcome:
        gradients, dtype = self._gradients(), self.now.base.dtype
        geometry = gradients.geometry()
        now = self.now._replace(norms=geometry.norms.astype(dtype))
        if self.weighting.reads_magnitudes:
            peaks, means = (x.astype(dtype) for x in gradients.magnitudes())
            now = now._replace(peaks=peaks, means=means)
        weighed = weigh(self.weighting, self.state, now)
        active = self.objective.active
        certain = sum(bool(on) for on in active if not is_traced(on))
        counts = range(certain, certain + sum(map(is_traced, active)) + 1)
        factors = combine(self.combiner, geometry, weighed.weights, now, counts)
        gradient = self.objective.as_params(gradients.combined(factors, weighed.weights))
        return Outcome(gradient, weighed, geometry, all_finite((geometry.norms, factors, gradient)))

    def _summed(self, diagnostics: Any) -> Outcome:
        """Each loss's gradient is taken as well for diagnostics, or to name one that is not finite."""
        weighed = weigh(self.weighting, self.state, self.now)
        gradient = self.objective.as_params(self.objective.summed(weighed.weights))
        finite = all_finite(gradient)
        unknown = jnp.full((len(weighed.weights),) * 2, jnp.nan, self.objective.dtype)

        def examined() -> Geometry:
            if diagnostics is False and is_traced(finite) and not self.objective.features:
                # XLA sets this branch's memory aside in every step, so it only names the term.
                return Geometry(
                    jnp.where(self.objective.finite_terms(), unknown[0], jnp.inf), unknown
                )
            return self._gradients().geometry()

        geometry = when(
            diagnostics is True or diagnostics | ~finite,
            examined,
            lambda: Geometry(unknown[0], unknown),
        )
        return Outcome(gradient, weighed, geometry, finite)
