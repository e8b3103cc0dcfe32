"""The draft head in JAX, and its training."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from experiments.distill_draft._data import Context, DraftBatch
from experiments.distill_draft._head import ADAM_EPSILON, LEARNING_RATE_SCALES, Frozen, Weights
from jax_impl.distill import DRAFT_POSITION_WEIGHTS, MarkovBias, bucket_loss, restrict_vocabulary

_ADAM = optax.scale_by_adam(eps=ADAM_EPSILON)


def drafts(
    w: Mapping[str, Array], frozen: Frozen, hidden: Float[Array, "B D"], context: Context
) -> Float[Array, "B 5 D"]:
    """Returns the drafts under teacher forcing."""

    def advance(state: Array, context: Context) -> tuple[Array, Array]:
        copied = jnp.where(context.matched[:, None] > 0, frozen.table[context.copied], 0)
        state += frozen.table[context.previous] @ w["token"] + copied @ w["copy"]
        state += w["match"][context.matched]
        x = _rms_norm(state)
        state += (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]
        x = _rms_norm(state)
        return state, x @ w["read"] + (x @ w["trust"]) * copied / x.shape[-1]

    start = (hidden - frozen.mean) / frozen.std
    _, by_position = jax.lax.scan(advance, start, jax.tree.map(jnp.transpose, context))
    return by_position.swapaxes(0, 1)


def _rms_norm(x: Float[Array, "B D"]) -> Float[Array, "B D"]:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


class JaxTrainer:
    def __init__(self, weights: Weights, frozen: Frozen, objective: Any) -> None:
        self._weights, self._frozen = jax.tree.map(jnp.array, (weights, frozen))
        self._state = _ADAM.init(self._weights)
        self._objective = objective

    def step(self, batch: DraftBatch, learning_rate: float) -> float:
        loss, self._weights, self._state = _step(
            self._weights, self._state, self._frozen, batch, learning_rate, self._objective
        )
        return float(loss)

    def weights(self) -> Weights:
        return {name: np.array(array) for name, array in self._weights.items()}


@partial(jax.jit, static_argnames="objective", donate_argnames=("weights", "state"))
def _step(
    weights: dict[str, Array],
    state: Any,
    frozen: Frozen,
    batch: DraftBatch,
    learning_rate: float,
    objective: Any,
) -> tuple[Float[Array, ""], dict[str, Array], Any]:
    distilling = objective != "labels"
    previous, labels = frozen.kept_index[batch.context.previous], frozen.kept_index[batch.labels]

    def loss_of(weights: dict[str, Array]) -> Float[Array, ""]:
        return bucket_loss(
            drafts(weights, frozen, batch.hidden, batch.context),
            frozen.table[frozen.kept],
            restrict_vocabulary(batch.teacher, frozen.kept) if distilling else None,
            markov=MarkovBias(weights["embed"], weights["proj"], previous + 1),
            bias=weights["bias"],
            labels=jnp.where(labels < 0, -100, labels),
            weights=DRAFT_POSITION_WEIGHTS,
            divergence=objective if distilling else "kl",
        ).loss

    loss, grads = jax.value_and_grad(loss_of)(weights)
    updates, state = _ADAM.update(grads, state)
    stepped = {
        name: weights[name] - learning_rate * scale * updates[name]
        for name, scale in LEARNING_RATE_SCALES.items()
    }
    return loss, stepped, state
