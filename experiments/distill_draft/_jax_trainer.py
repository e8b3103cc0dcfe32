"""Trains the draft head in JAX."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from experiments.distill_draft._data import DraftBatch
from experiments.distill_draft._head import RATE_SCALES, Frozen, Weights
from jax_impl.distill import DRAFT_POSITION_WEIGHTS, MarkovBias, bucket_loss

_ADAM = optax.scale_by_adam()


def draft(
    weights: Mapping[str, Array], frozen: Frozen, hidden: Float[Array, "B D"]
) -> Float[Array, "B 5 D"]:
    x = (hidden - frozen.mean) / frozen.spread
    change = jnp.einsum("bh,jhd->bjd", jax.nn.silu(x @ weights["up"]), weights["down"])
    change = change + weights["gain"] * x[:, None] + weights["shift"]
    return hidden[:, None] + jnp.multiply(frozen.spread, change)


class JaxTrainer:
    def __init__(self, weights: Weights, frozen: Frozen, objective: Any) -> None:
        self._weights, self._frozen = jax.tree.map(jnp.array, (weights, frozen))
        self._state = _ADAM.init(self._weights)
        self._objective = objective

    def step(self, batch: DraftBatch, rate: float) -> float:
        loss, self._weights, self._state = _step(
            self._weights, self._state, self._frozen, batch, rate, self._objective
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
    rate: float,
    objective: Any,
) -> tuple[Float[Array, ""], dict[str, Array], Any]:
    distilling = objective != "labels"

    def loss_of(weights: dict[str, Array]) -> Float[Array, ""]:
        return bucket_loss(
            draft(weights, frozen, batch.hidden),
            frozen.head,
            batch.teacher if distilling else None,
            markov=MarkovBias(weights["embed"], weights["proj"], batch.previous),
            labels=batch.labels,
            weights=DRAFT_POSITION_WEIGHTS,
            divergence=objective if distilling else "kl",
        ).loss

    loss, grads = jax.value_and_grad(loss_of)(weights)
    updates, state = _ADAM.update(grads, state)
    stepped = {
        name: weights[name] - rate * scale * updates[name] for name, scale in RATE_SCALES.items()
    }
    return loss, stepped, state
