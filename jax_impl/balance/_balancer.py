"""The balancer: settings, and pure functions of a state."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Int

from jax_impl.balance._branches import is_traced, when
from jax_impl.balance._geometry import all_finite
from jax_impl.balance._objective import Objective
from jax_impl.balance._parameters import checked_leaves, shared_marks
from jax_impl.balance._report import report_of
from jax_impl.balance._schedules import schedule
from jax_impl.balance._step import Step
from jax_impl.balance._trunk import run_trunk
from jax_impl.balance._weightings import remember
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Fixed,
    Observation,
    Recipe,
    check_compared,
    checked_step,
    initial_state,
    state_from_dict,
    state_to_dict,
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
        return _on_device(initial_state(len(self.terms), self.weighting))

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
        update: Bool[ArrayLike, ""] = True,
        features: Callable[..., Any] | None = None,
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
            update: If false, use the weights of the last update, or the base weights before any, and
                return the state as it came. A line search then sees one objective, `report.total`.
            features: A trunk that the losses share. `features(params, *args)` gives its outputs, and
                `loss_fn(params, outputs, *args)` gets them. The gradients are compared and combined
                there, the trunk is differentiated once, and the heads get the weighted sum.
        """
        number: Any = step if is_traced(step) else checked_step(step)
        state = self._checked(state, number)
        check_compared(shared, features)
        checked_leaves(params)
        objective = partial(
            Objective,
            loss_fn=loss_fn,
            params=params,
            args=args,
            terms=self.terms,
            has_aux=has_aux,
            micro_batches=micro_batches,
            axis_name=axis_name,
            features=None if features is None else run_trunk(features, params, args, micro_batches),
        )
        due = diagnostics or self.diagnostics_due(number)
        take = partial(self._take, objective, state, number, shared_marks(params, shared), due)
        return when(update, partial(take, True), partial(take, False))

    def inspect(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        state: BalancerState,
        *args: Any,
        **options: Any,
    ) -> BalanceReport:
        """The report that `grad` would give, with diagnostics."""
        options["diagnostics"] = True
        return self.grad(loss_fn, params, state, *args, **options)[2]

    def state_dict(self, state: BalancerState) -> dict[str, Any]:
        """The state in JSON's types. The torch side reads it too."""
        return state_to_dict(jax.device_get(state), self.terms, self.weighting)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> BalancerState:
        return _on_device(state_from_dict(state_dict, self.terms, self.weighting))

    def _take(
        self,
        make_objective: Callable[..., Objective],
        state: BalancerState,
        step: Any,
        marks: list[bool],
        diagnostics: Any,
        update: bool,
    ) -> tuple[Any, BalancerState, BalanceReport]:
        activations, base, active = schedule(self.terms, step, None if update else state)
        objective = make_objective(active=active, is_held=not update)
        raw, aux = objective.values()
        losses = raw / jnp.array([term.scale for term in self.terms], float)
        now = Observation(self.seed, step, self.main, jnp.array(active), base, losses)
        work = Step(
            self.weighting if update else Fixed(), self.combiner, state, now, objective, marks
        )
        gradient, weighed, geometry, finite = work.resolve(diagnostics)
        finite &= all_finite((weighed, activations, jnp.where(now.active, losses, 0)))
        finite &= (activations >= 0).all() & (step >= 0)
        if update:
            state = jax.tree.map(
                lambda new, old: jnp.where(finite, new, old).astype(old.dtype),
                remember(weighed, losses),
                state,
            )
        is_measured = is_traced(finite) or not finite or work.reads_gradients() or diagnostics
        shown = state._replace(weights=weighed.weights)
        report = report_of(self, now, raw, activations, shown, geometry if is_measured else None)
        report = replace(report, aux=aux, sound=finite)
        if not is_traced(finite) and not finite:
            report.check()
        return jax.tree.map(lambda leaf: jnp.where(finite, leaf, jnp.nan), gradient), state, report

    def _checked(self, state: Any, step: Any) -> BalancerState:
        if not (
            isinstance(state, BalancerState)
            and state.carried.shape == (len(self.terms),)
            and len(state.extra) == self.weighting.extra_numbers
        ):
            raise ValueError(
                "state is not this balancer's; pass what init() or the last grad() returned"
            )
        if is_traced(step) and (step.shape or not jnp.issubdtype(step.dtype, jnp.integer)):
            raise TypeError(f"step is {step.dtype}{list(step.shape)}; pass an integer")
        if state.weights is None:  # it was made from the six fields of version 0.1
            return state._replace(weights=jnp.full_like(state.carried, jnp.nan))
        return state


def _on_device(state: BalancerState) -> BalancerState:
    calls, *columns, extra = state
    return BalancerState._make(
        (jnp.asarray(calls, jnp.int32), *map(jnp.asarray, columns), tuple(map(jnp.asarray, extra)))
    )
