"""The balancer: settings, and pure functions of a state."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Int

from jax_impl.balance._branches import is_traced, when
from jax_impl.balance._geometry import Geometry, all_finite
from jax_impl.balance._parameters import Objective
from jax_impl.balance._step import Step
from jax_impl.balance._weightings import Evidence, activation, is_on, remember
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Recipe,
    checked_step,
    initial_state,
    state_from_dict,
    state_to_dict,
)

jax.tree_util.register_dataclass(
    BalanceReport,
    data_fields=["step", "table", "norms", "cosine_matrix", "projection_table", "aux", "sound"],
    meta_fields=["terms"],
)


class Balancer(Recipe):
    """Gives each loss a weight, and combines the weighted gradients into one.

    Example:
        >>> from jax_impl.balance import LossTerm
        >>> losses = lambda x: {"fit": x[0], "side": x[1] - 5 * x[0]}
        >>> balancer = Balancer([LossTerm("fit", main=True), LossTerm("side")], combiner="protect_main")
        >>> grad, state, report = balancer.grad(losses, jnp.zeros(2), balancer.init(), step=0)
        >>> grad.round(4).tolist(), bool(report.projections["side"].projected)
        ([1.0, 1.0], True)
    """

    def init(self) -> BalancerState:
        return _on_device(initial_state(len(self.terms)))

    def grad(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        state: BalancerState,
        *args: Any,
        step: Int[ArrayLike, ""],
        has_aux: bool = False,
        shared: Any = None,
        diagnostics: bool = False,
        micro_batches: Any = None,
        axis_name: Hashable | None = None,
    ) -> tuple[Any, BalancerState, BalanceReport]:
        """The balanced gradient of `loss_fn(params, *args)`, the next state, and the report.

        An active loss or gradient that is not finite raises. Under `jit` it makes the gradient NaN and
        leaves the state as it was, and `report.check()` names the term.

        Args:
            loss_fn: Returns a scalar for each active term, by name. It is traced several times.
            has_aux: It returns a pair, whose second half becomes `report.aux`.
            shared: The parameters that the weighting and the combiner look at, as optax takes a mask:
                a tree prefix of bools, or a function that gives one. The others get the weighted sum.
            diagnostics: Report gradient norms and cosines.
            micro_batches: Arrays with one leading axis. `loss_fn(params, slice, *args)` is called on
                each slice in turn, and the results add. `report.aux` is then stacked.
            axis_name: Inside `shard_map` or `pmap`, the axis to average over. `jit` needs none.
        """
        number: Any = step if is_traced(step) else checked_step(step)
        self._check(state, number)
        active = [term.weight > 0 and is_on(term.schedule, number) for term in self.terms]
        objective = Objective(
            loss_fn,
            params,
            args,
            self.terms,
            active,
            has_aux=has_aux,
            micro_batches=micro_batches,
            axis_name=axis_name,
        )
        raw, aux = objective.values()
        ramps = jnp.stack([activation(term.schedule, number) for term in self.terms])
        weights, scales = jnp.array([(term.weight, term.scale) for term in self.terms], float).T
        now = Evidence(self.seed, number, self.main, weights * ramps, raw / scales)

        work = Step(self, state, now, objective, active, tuple(objective.marks(shared)))
        needed = self.reads_gradients(number)
        due = diagnostics or self.diagnostics_due(number)
        outcome = when(needed, work.apart, partial(work.together, due))
        gradient = objective.as_params(outcome.gradient)
        sound = outcome.finite & all_finite(gradient) & (number >= 0)
        sound &= (jnp.isfinite(now.losses) | (now.base == 0)).all()
        stepped = remember(state, now.losses, outcome.carried)
        state = jax.tree.map(
            lambda new, old: jnp.where(sound, new, old).astype(old.dtype), stepped, state
        )
        ema = jnp.where(state.seen, state.ema, jnp.nan)
        table = jnp.stack([raw, now.losses, ema, ramps, outcome.weights])
        unmeasured = not is_traced(sound) and sound and not (needed or due)
        diagnosis = () if unmeasured else self._diagnosis(outcome.geometry)
        report = replace(BalanceReport(self.terms, number, table, *diagnosis), aux=aux, sound=sound)
        if not is_traced(sound) and not sound:
            report.check()
        return jax.tree.map(lambda leaf: jnp.where(sound, leaf, jnp.nan), gradient), state, report

    def inspect(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        state: BalancerState,
        *args: Any,
        **options: Any,
    ) -> BalanceReport:
        """The report that `grad` would give, with diagnostics."""
        return self.grad(loss_fn, params, state, *args, **options | {"diagnostics": True})[2]

    def state_dict(self, state: BalancerState) -> dict[str, Any]:
        """The state in JSON's types. The torch side reads it too."""
        return state_to_dict(jax.device_get(state), self.terms, self.weighting)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> BalancerState:
        return _on_device(state_from_dict(state_dict, self.terms, self.weighting))

    def _check(self, state: Any, step: Any) -> None:
        if not isinstance(state, BalancerState) or state.carried.shape != (len(self.terms),):
            raise ValueError(
                "state is not this balancer's; pass what init() or the last grad() returned"
            )
        if is_traced(step) and (step.shape or not jnp.issubdtype(step.dtype, jnp.integer)):
            raise TypeError(f"step is {step.dtype}{list(step.shape)}; pass an integer")

    def _diagnosis(self, geometry: Geometry) -> tuple[Any, ...]:
        if self.combiner != "protect_main":
            return geometry
        before = geometry.cosines[self.main]
        return *geometry, jnp.stack([before, jnp.maximum(before, 0)], axis=1)


def _on_device(state: BalancerState) -> BalancerState:
    return BalancerState(jnp.asarray(state.calls, jnp.int32), *map(jnp.asarray, state[1:]))
