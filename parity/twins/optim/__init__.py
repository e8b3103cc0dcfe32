"""Slab AdamW in torch, JAX and a reference: the weights after 200 steps, and every statistic."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

from jax_impl.optim import slab_adamw, step_stats
from parity import Check, Constant, Report, Twin, compare_optimizers
from parity.twins.optim import problem
from parity.twins.optim.problem import LEARNING_RATE, SETTINGS, STEPS
from parity.twins.optim.reference import backward, train_by_hand
from torch_impl.optim import SlabAdamW


def train_in_torch(start: dict[str, Any], tokens: Any, labels: Any) -> Any:
    weights = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    optimizer = SlabAdamW(
        weights | {"head.weight": weights["embed.weight"]}, LEARNING_RATE, **SETTINGS
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    history = []
    for step in range(STEPS):
        optimizer.zero_grad()
        backward(weights, tokens, labels, step)
        history.append(optimizer.step_with_stats().table)
        scheduler.step()
    return weights, torch.tensor(history)


@jax.jit
def train_in_jax(start: dict[str, Any], tokens: Any, labels: Any) -> Any:
    tx = slab_adamw(start, optax.cosine_decay_schedule(LEARNING_RATE, STEPS), **SETTINGS)

    def train_step(carry: Any, batch: Any) -> Any:
        weights, state = carry
        gated = problem.uses_gate(state.step)

        def loss(weights: dict[str, Any]) -> Any:
            def gate(x: Any) -> Any:
                return jnp.where(gated, x + jnp.tanh(x @ weights["layers.0.mlp.gate.weight"]), x)

            scores = problem.logits(weights, batch[0], gate, jnp.tanh)
            return optax.softmax_cross_entropy_with_integer_labels(scores, batch[1]).mean()

        grads = jax.grad(loss)(weights)
        updates, stepped = tx.update(
            grads, state, weights, has_grad={"layers.0.mlp.gate.weight": gated}
        )
        stats = step_stats(weights, grads, updates, plan=tx.plan, step=state.step)
        return (optax.apply_updates(weights, updates), stepped), stats.table

    (weights, _), history = jax.lax.scan(train_step, (start, tx.init(start)), (tokens, labels))
    return weights, history


def _case(seed: int) -> tuple[Any, ...]:
    weights, tokens, labels = problem.make_case(seed)
    return Constant(weights), tokens, labels


def _under_any_size_of_gradient() -> Report:
    weights = problem.make_case()[0]
    return compare_optimizers(
        lambda params: SlabAdamW(zip(weights, params, strict=True), LEARNING_RATE, **SETTINGS),
        slab_adamw(weights, LEARNING_RATE, **SETTINGS),
        weights,
        steps=60,
    )


TWINS = [
    Twin("optim/200 steps", train_in_torch, train_in_jax, [partial(_case, 0)], train_by_hand),
    Check("optim/gradients from 1e-7 to 1e3", _under_any_size_of_gradient),
]
