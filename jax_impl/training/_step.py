"""A training step and an evaluation as pure functions, over stacked micro-batches."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import keystr
from jaxtyping import Array, Int

from jax_impl._dtypes import wide_dtype
from jax_impl.balance import Balancer, BalanceReport, BalancerState
from jax_impl.optim import step_stats
from jax_impl.training._base import VisionLanguageModel
from jax_impl.training._batches import Batch, count_tokens
from twinspec.optim import StepStats, plain_name
from twinspec.training import StepReport, TokenCounts, non_finite_loss, non_finite_step

_STATISTICS = nnx.Not((nnx.Param, nnx.RngState))


class RunState(NamedTuple):
    """The arrays of a run. `variables` are the model's besides its parameters, such as RNG streams.

    The fields' names are keys in checkpoints.
    """

    params: Any
    variables: Any
    optimizer: Any
    balancer: BalancerState | None

    @classmethod
    def of(cls, model: nnx.Module, optimizer: Any, balancer: BalancerState | None) -> "RunState":
        return cls(
            nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param)), optimizer, balancer
        )


class BackwardOutput(NamedTuple):
    """What the backward passes of a step give besides the gradients."""

    metrics: dict[str, Array]  # stacked over the micro-batches
    balance: BalanceReport | None


def train_step(
    optimizer: optax.GradientTransformation,
    balancer: Balancer | None,
    graph: Any,
    state: RunState,
    batches: Batch,
    step: Int[Array, ""],
    stats: bool,
) -> tuple[RunState, StepReport, Any]:
    """Return the next state, the report, and the flags that `check_finite` takes."""
    counts = _count_tokens(batches)
    model = nnx.merge(graph, state.params, state.variables, copy=True)
    # What a slab optimizer has frozen for good must not count in clipping or balancing either.
    planned = {name for group in getattr(optimizer, "plan", ()) for name in group.param_names}

    def is_trained(path: Any, param: Any) -> bool:
        is_planned = not planned or plain_name(".".join(map(str, path))) in planned
        return is_planned and model.trainable(path, param)

    trainable = nnx.map_state(
        lambda path, x: jax.tree.map(lambda _: is_trained(path, x), x), state.params
    )
    grads, state, backward = _accumulate_gradients(
        balancer, model, state, batches, counts.normalizer, step, trainable
    )
    grads = model.on_after_backward(grads)
    metrics = _reduce_metrics(backward.metrics)
    state, statistics = _update(optimizer, stats, state, grads, metrics["loss"], step, trainable)
    nnx.update(model, state.params)
    model.on_before_zero_grad(grads)
    report = StepReport(metrics, counts, backward.balance, statistics)  # type: ignore[arg-type]
    finite = jax.tree.map(lambda x: jnp.isfinite(x).all(), grads)
    return RunState.of(model, state.optimizer, state.balancer), report, finite


def evaluate(graph: Any, params: Any, variables: Any, batches: Batch) -> dict[str, Array]:
    normalizer = _count_tokens(batches).normalizer

    def metrics(batch: Batch) -> Any:
        model = nnx.merge(graph, params, variables, copy=True)
        return model.validation_step(batch, normalizer).metrics

    return _reduce_metrics(jax.lax.map(metrics, batches))


def check_finite(
    step: int, metrics: Mapping[str, float], balance: BalanceReport | None, finite: Any
) -> None:
    """Raise on every process if the loss or a gradient is not finite. It runs outside `jit`."""
    if balance:  # it knows which terms are active
        balance.check()
    elif not math.isfinite(metrics["loss"]):
        raise non_finite_loss(step, metrics)
    if paths := [path for path, is_finite in jax.tree.leaves_with_path(finite) if not is_finite]:
        name = keystr(paths[0][:-1], simple=True, separator=".")
        raise non_finite_step(step, f"the gradient of {name}")


def _accumulate_gradients(
    balancer: Balancer | None,
    model: VisionLanguageModel,
    state: RunState,
    batches: Batch,
    normalizer: Array,
    step: Array,
    trainable: Any,
) -> tuple[Any, RunState, BackwardOutput]:
    """Sum the gradients of all micro-batches. The model takes the last one's variables."""
    graph = nnx.graphdef(model)

    def losses(params: Any, numbered: tuple[Array, Batch, Any]) -> tuple[Any, Any]:
        number, batch, statistics = numbered
        params = jax.tree.map(
            lambda x, trains: x if trains else jax.lax.stop_gradient(x), params, trainable
        )
        copy = nnx.merge(graph, params, _fold_in_keys(state.variables, step, number), copy=True)
        nnx.update(copy, statistics)
        out = copy.training_step(batch, normalizer)
        variables = nnx.state(copy, _STATISTICS)
        return out.losses if balancer else out.loss, (out.metrics, variables)

    def advance(statistics: Any, numbered: tuple[Array, Batch]) -> tuple[Any, Any]:
        return losses(state.params, (*numbered, statistics))[1][1], statistics

    # Each micro-batch starts from the running statistics that the one before left. They take a forward
    # pass of their own, of which XLA keeps only what they depend on.
    numbers, starts = jnp.arange(len(batches["tokens"])), nnx.State[Any, Any]({})
    if len(numbers) > 1 and jax.tree.leaves(first := nnx.state(model, _STATISTICS)):
        _, starts = jax.lax.scan(advance, first, (numbers, batches))
    numbered = numbers, batches, starts
    balance, balancer_state = None, state.balancer
    if balancer and state.balancer:
        grads, balancer_state, balance = balancer.grad(
            losses,
            state.params,
            state.balancer,
            step=step,
            has_aux=True,
            shared=trainable,
            micro_batches=numbered,
        )
        metrics, variables = balance.aux
        balance = replace(balance, aux=None)
    else:
        grads, (metrics, variables) = _sum_gradients(losses, state.params, numbered)
    nnx.update(model, jax.tree.map(lambda x: x[-1], variables))
    return grads, state._replace(balancer=balancer_state), BackwardOutput(metrics, balance)


def _reduce_metrics(metrics: Mapping[str, Array]) -> dict[str, Array]:
    """Sum over the micro-batches. Each is of global arrays, so it covers all devices already."""
    return dict(jax.tree.map(jnp.sum, metrics))


def _update(
    optimizer: Any,
    stats: bool,
    state: RunState,
    grads: Any,
    loss: Array,
    step: Array,
    trainable: Any,
) -> tuple[RunState, StepStats | None]:
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        grads, state.optimizer, state.params, value=loss
    )
    updates = jax.tree.map(lambda x, trains: x if trains else jnp.zeros_like(x), updates, trainable)
    statistics = None
    if stats:
        statistics = step_stats(state.params, grads, updates, plan=optimizer.plan, step=step)
    params = optax.apply_updates(state.params, updates)
    return state._replace(params=params, optimizer=optimizer_state), statistics


def _count_tokens(batches: Batch) -> TokenCounts[Array]:
    return count_tokens(
        {key: jax.lax.collapse(batches[key], 0, 2) for key in ("tokens", "mask", "attention_mask")}
    )


def _sum_gradients(loss: Any, params: Any, batches: Any) -> tuple[Any, Any]:
    """The sum is kept in float32 or higher precision."""

    def add(total: Any, batch: Any) -> tuple[Any, Any]:
        grads, aux = jax.grad(loss, has_aux=True)(params, batch)
        return optax.tree.add(total, grads), aux

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide_dtype(x)), params)
    total, aux = jax.lax.scan(add, zeros, batches)
    return optax.tree.cast_like(total, params), aux


def _fold_in_keys(variables: Any, step: Array, micro_batch: Array) -> Any:
    """Fold the step and the micro-batch into each RNG stream's key, so that none has to advance."""

    def fold(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        folded: Any = jax.vmap(
            lambda key: jax.random.fold_in(jax.random.fold_in(key, step), micro_batch)
        )
        return jnp.reshape(folded(x.reshape(-1)), x.shape)

    return jax.tree.map(fold, variables)
