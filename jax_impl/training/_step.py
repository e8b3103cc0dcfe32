"""A training step and an evaluation as pure functions, over stacked micro-batches."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Int

from jax_impl._dtypes import wide_dtype
from jax_impl.balance import Balancer, BalancerState
from jax_impl.optim import step_stats
from jax_impl.training._batches import Batch, count_tokens
from twinspec.training import StepReport, TokenCounts


class RunState(NamedTuple):
    """`variables` are the model's other than parameters, such as random streams and running means."""

    params: Any
    variables: Any
    optimizer: Any
    balancer: BalancerState | None

    @classmethod
    def of(cls, model: nnx.Module, optimizer: Any, balancer: BalancerState | None) -> "RunState":
        return cls(
            nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param)), optimizer, balancer
        )


@dataclass(frozen=True)
class Stepper:
    """What is static in a run, besides the model's graph."""

    optimizer: Any
    balancer: Balancer | None

    def step(
        self, graph: Any, state: RunState, batches: Batch, number: Int[Array, ""], stats: bool
    ) -> tuple[RunState, StepReport, Any]:
        """Also says for each gradient whether it is finite."""
        counts = _counts(batches)
        model = nnx.merge(graph, state.params, state.variables, copy=True)
        trainable = nnx.map_state(
            lambda path, x: jax.tree.map(lambda _: model.trainable(path, x), x), state.params
        )

        def losses(params: Any, numbered: tuple[Array, Batch]) -> tuple[Any, Any]:
            params = jax.tree.map(
                lambda x, moves: x if moves else jax.lax.stop_gradient(x), params, trainable
            )
            own = nnx.merge(
                graph, params, _reseeded(state.variables, number, numbered[0]), copy=True
            )
            out = own.training_step(numbered[1], counts.normalizer)
            changed = nnx.state(own, nnx.Not((nnx.Param, nnx.RngState)))
            return out.losses if self.balancer else out.loss, (out.metrics, changed)

        numbered = jnp.arange(len(batches["tokens"])), batches
        balance, balanced = None, state.balancer
        if self.balancer and state.balancer:
            grads, balanced, balance = self.balancer.grad(
                losses,
                state.params,
                state.balancer,
                step=number,
                has_aux=True,
                shared=trainable,
                micro_batches=numbered,
            )
            metrics, changed = balance.aux
            balance = replace(balance, aux=None)
        else:
            grads, (metrics, changed) = _summed_gradients(losses, state.params, numbered)
        nnx.update(model, jax.tree.map(lambda x: x[-1], changed))

        grads = model.on_after_backward(grads)
        metrics = jax.tree.map(jnp.sum, metrics)
        updates, moments = optax.with_extra_args_support(self.optimizer).update(
            grads, state.optimizer, state.params, value=metrics["loss"]
        )
        updates = jax.tree.map(
            lambda x, moves: x if moves else jnp.zeros_like(x), updates, trainable
        )
        measured = (
            step_stats(state.params, grads, updates, plan=self.optimizer.plan, step=number)
            if stats
            else None
        )
        nnx.update(model, optax.apply_updates(state.params, updates))
        model.on_before_zero_grad(grads)
        report = StepReport(metrics, counts, balance, measured)  # type: ignore[arg-type]
        return RunState.of(model, moments, balanced), report, jax.tree.map(_finite, grads)


def evaluate(graph: Any, params: Any, variables: Any, batches: Batch) -> dict[str, Array]:
    normalizer = _counts(batches).normalizer

    def metrics(batch: Batch) -> Any:
        return (
            nnx.merge(graph, params, variables, copy=True)
            .validation_step(batch, normalizer)
            .metrics
        )

    return dict(jax.tree.map(jnp.sum, jax.lax.map(metrics, batches)))


def _counts(batches: Batch) -> TokenCounts[Array]:
    return count_tokens(
        {key: jax.lax.collapse(batches[key], 0, 2) for key in ("tokens", "mask", "attention_mask")}
    )


def _summed_gradients(loss: Any, params: Any, batches: Any) -> tuple[Any, Any]:
    def add(total: Any, batch: Any) -> tuple[Any, Any]:
        grads, aux = jax.grad(loss, has_aux=True)(params, batch)
        return optax.tree.add(total, grads), aux

    wide = jax.tree.map(lambda x: jnp.zeros_like(x, wide_dtype(x)), params)
    total, aux = jax.lax.scan(add, wide, batches)
    return optax.tree.cast_like(total, params), aux


def _reseeded(variables: Any, step: Array, micro_batch: Array) -> Any:
    """Draws depend on the streams' keys and these two numbers, so the streams never have to advance."""

    def fold(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        folded: Any = jax.vmap(
            lambda key: jax.random.fold_in(jax.random.fold_in(key, step), micro_batch)
        )
        return jnp.reshape(folded(x.reshape(-1)), x.shape)

    return jax.tree.map(fold, variables)


def _finite(x: Array) -> Bool[Array, ""]:
    return jnp.isfinite(x).all()
