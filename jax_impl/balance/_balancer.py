"""The balancer: settings, and pure functions of a state."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_impl.balance._branches import cond, is_traced
from jax_impl.balance._geometry import all_finite
from jax_impl.balance._objective import Objective
from jax_impl.balance._parameters import checked_leaves, flat_shared_mask
from jax_impl.balance._report import build_report
from jax_impl.balance._schedules import schedule
from jax_impl.balance._step import Step
from jax_impl.balance._trunk import run_trunk
from jax_impl.balance._weightings import record_step
from twinspec.balance import (
    BalancerBase,
    BalanceReport,
    BalancerState,
    Fixed,
    LossTerm,
    Observation,
    Weighting,
    WeightingInputs,
    check_shared_or_features,
    checked_step,
    initial_state,
    state_from_dict,
    state_to_dict,
)


class Balancer(BalancerBase):
    """Weights several losses, and combines their weighted gradients into one.

    The balancer holds only settings: `init` creates its state, and `grad` is a pure function to use
    in place of `jax.grad`. Over the `m` active terms, it computes:

        g_i      = gradient of (loss_i / scale_i)
        w        = weighting(base weights, losses, gradients)
        gradient = combiner(w_1 * g_1, ..., w_m * g_m)

    Any weighting works with any combiner. A step takes one backward pass for each active term. With the
    combiner `sum` and a weighting that does not need the gradients, the terms share one pass, except
    for an `OptionalLoss`, and those that a schedule may switch off at a traced step.

    Args:
        terms: The losses, with distinct names.
        weighting: A name from `WEIGHTINGS`, which gives that weighting's defaults; settings such as
            `Annealing(every=5)`; or a function, as `CustomWeighting` takes one.
        combiner: A name from `COMBINERS`, or a function. That gets the `[m, m]` Gram matrix of the `m`
            active terms' weighted gradients, and returns a coefficient for each of them.
        seed: Together with the step, it determines every random draw.
        diagnostics_every: Report gradient norms and cosines at each step that is a multiple of this,
            even if the weighting and the combiner do not need them.

    Raises:
        ValueError: If a name is unknown, or if the method needs a main term and there is none.

    Examples:
        The auxiliary gradient is `[-5, 1]`, and `protect_main` removes its part against `[1, 0]`.

        >>> import jax, jax.numpy as jnp
        >>> from jax_impl.balance import Balancer, LossTerm
        >>> balancer = Balancer([LossTerm("fit", main=True), LossTerm("aux")], combiner="protect_main")
        >>> def loss_fn(x):
        ...     return {"fit": x[0], "aux": x[1] - 5 * x[0]}
        >>> @jax.jit
        ... def balanced_grad(x, state, step):
        ...     return balancer.grad(loss_fn, x, state, step=step)
        >>> grad, state, report = balanced_grad(jnp.zeros(2), balancer.init(), 0)
        >>> [round(x, 4) for x in grad.tolist()], bool(report.projections["aux"].projected)
        ([1.0, 1.0], True)

        Save the state with each checkpoint, and load it to resume.

        >>> saved = balancer.state_dict(state)
        >>> int(balancer.load_state_dict(saved).calls)
        1
    """

    def __init__(
        self,
        terms: Iterable[LossTerm],
        weighting: str | Weighting | Callable[[WeightingInputs], Any] = "fixed",
        combiner: str | Callable[[Float[Array, "m m"]], Any] = "sum",
        seed: int = 0,
        *,
        diagnostics_every: int | None = None,
    ) -> None:
        super().__init__(terms, weighting, combiner, seed, diagnostics_every)

    def init(self) -> BalancerState:
        """Creates the balancer's state.

        Returns:
            The state before the first step.
        """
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
        """Computes the balanced gradient of `loss_fn(params, *args)`.

        Args:
            loss_fn: Returns a scalar for each active term, by name. For a batch without labels
                for a term it returns None, or an `OptionalLoss` if that depends on traced values. It is
                traced several times.
            params: A pytree of floating-point arrays to differentiate with respect to.
            state: What `init`, `load_state_dict` or the last `grad` returned.
            *args: Further arguments of `loss_fn`, which are not differentiated.
            step: The optimizer step, from 0. It may be traced.
            has_aux: Whether `loss_fn` returns a pair: the losses, and a value for `report.aux`.
            shared: The parameters at which the gradients are compared and combined, given as optax
                takes a mask: a tree prefix of bools, or a function from `params` to one. The others get
                the weighted sum. By default all are shared.
            diagnostics: Report gradient norms and cosines.
            micro_batches: A pytree of arrays with a common leading axis. `loss_fn(params, slice, *args)`
                is called on each slice in turn, and the losses are summed. `report.aux` is stacked.
            axis_name: Inside `shard_map` or `pmap`, the axis to average over. Each loss is averaged
                over the devices that have it. `jit` needs none.
            update: If False, use the weights of the last update, or the base weights before any, and
                return the state unchanged. A line search then sees one objective, `report.total`.
            features: A trunk that the losses share, called as `features(params, *args)`. Its outputs go
                to `loss_fn(params, outputs, *args)`, and a micro-batch goes before `*args` in both. The
                gradients are compared and combined at those outputs, the trunk is differentiated once,
                and the heads get the weighted sum. It cannot be used with `shared`.

        Returns:
            The gradient, with the structure and dtypes of `params`; the next state; and the report.

        Raises:
            ValueError: If a loss is unknown or is not a scalar, if an active loss is missing, or if an
                active loss or a gradient is not finite. Under `jit`, a bad value makes the gradient NaN
                and leaves the state unchanged instead, and `report.check()` raises.

        References:
            For `features`: Sener and Koltun, [Multi-Task Learning as Multi-Objective
            Optimization](https://arxiv.org/abs/1810.04650), 2018
        """
        checked: Any = step if is_traced(step) else checked_step(step)
        state = self._checked(state, checked)
        check_shared_or_features(shared, features)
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
        due = diagnostics or self.diagnostics_due(checked)
        run = partial(self._grad, objective, state, checked, flat_shared_mask(params, shared), due)
        return cond(update, partial(run, True), partial(run, False))

    def inspect(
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
    ) -> BalanceReport:
        """Computes a step's report with gradient norms and cosines. It takes the arguments of `grad`.

        Args:
            loss_fn: Returns a scalar for each active term, by name.
            params: A pytree of floating-point arrays to differentiate with respect to.
            state: The balancer's state.
            *args: Further arguments of `loss_fn`.
            step: The optimizer step.
            has_aux: Whether `loss_fn` returns a pair: the losses, and a value for `report.aux`.
            shared: A mask of the parameters at which the gradients are compared.
            diagnostics: Has no effect, since this report always has them.
            micro_batches: A pytree of arrays whose leading axis is summed over.
            axis_name: Inside `shard_map` or `pmap`, the axis to average over.
            update: If False, report the weights of the last update.
            features: A shared trunk, at whose outputs the gradients are compared instead.

        Returns:
            The report that `grad` would give with `diagnostics=True`.

        Examples:
            >>> import jax, jax.numpy as jnp
            >>> from jax_impl.balance import Balancer, LossTerm
            >>> balancer = Balancer([LossTerm("fit"), LossTerm("aux")])
            >>> def loss_fn(x):
            ...     return {"fit": x[0], "aux": 4 * x[1] - 3 * x[0]}
            >>> report = jax.jit(lambda x: balancer.inspect(loss_fn, x, balancer.init(), step=0))(jnp.ones(2))
            >>> round(float(report.cosines["fit"]["aux"]), 4)
            -0.6
        """
        _, _, report = self.grad(
            loss_fn,
            params,
            state,
            *args,
            step=step,
            has_aux=has_aux,
            shared=shared,
            diagnostics=True,
            micro_batches=micro_batches,
            axis_name=axis_name,
            update=update,
            features=features,
        )
        return report

    def state_dict(self, state: BalancerState) -> dict[str, Any]:
        """Exports a state, outside `jit`.

        Args:
            state: The state to export.

        Returns:
            A dictionary of JSON's types, with the numbers of each term under its name. The torch
            balancer can load it too.
        """
        return state_to_dict(jax.device_get(state), self.terms, self.weighting)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> BalancerState:
        """Rebuilds a state from its saved form.

        Args:
            state_dict: What `state_dict` returned, in torch or in JAX. The terms may be in another order.

        Returns:
            The state to pass to `grad`.

        Raises:
            ValueError: If it is from other terms, another weighting or a newer format, or is damaged.
        """
        return _on_device(state_from_dict(state_dict, self.terms, self.weighting))

    def _grad(
        self,
        make_objective: Callable[..., Objective],
        state: BalancerState,
        step: Any,
        shared_mask: list[bool],
        diagnostics: Any,
        update: bool,
    ) -> tuple[Any, BalancerState, BalanceReport]:
        activations, base, scheduled = schedule(self.terms, step, None if update else state)
        objective = make_objective(active=scheduled, is_frozen=not update)
        raw, shares, aux = objective.values()
        objective = objective.with_shares(shares)
        objective.check_features_are_used()
        losses = raw / jnp.array([term.scale for term in self.terms], float)
        active = jnp.array(objective.active)
        absent = jnp.array(scheduled) & ~active
        current = Observation(self.seed, step, self.main, active, absent, base, losses)
        balanced_step = Step(
            self.weighting if update else Fixed(),
            self.combiner,
            state,
            current,
            objective,
            shared_mask,
        )
        gradient, new_state, geometry, finite = balanced_step.resolve(diagnostics)
        finite &= all_finite((new_state, activations, jnp.where(current.active, losses, 0)))
        finite &= (activations >= 0).all() & (step >= 0)
        if update:
            counts = finite & (active.any() | ~absent.any())
            state = jax.tree.map(
                lambda new, old: jnp.where(counts, new, old).astype(old.dtype),
                record_step(state, new_state, current),
                state,
            )
        is_measured = (
            is_traced(finite) or not finite or balanced_step.reads_gradients() or diagnostics
        )
        reported = state._replace(weights=new_state.weights)
        report = build_report(
            self, current, raw, activations, reported, geometry if is_measured else None
        )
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
