"""The model and its training step in JAX. It starts from the torch model's weights."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

import parity
from experiments.associative_recall import _torch_model
from experiments.associative_recall._task import VALUES, VOCABULARY, Batch
from experiments.associative_recall._torch_model import WIDTH, WINDOW
from jax_impl.memory import NeuralMemory

_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())


class Model(nnx.Module):
    def __init__(self, memory: dict[str, Any] | None, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.conv = nnx.Conv(
            WIDTH, WIDTH, WINDOW, padding="CAUSAL", feature_group_count=WIDTH, rngs=rngs
        )
        self.memory = None if memory is None else NeuralMemory(**memory, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VALUES, rngs=rngs)

    def __call__(self, tokens: Int[Array, "B T"], queries: int) -> Float[Array, "B queries values"]:
        x = self.embed(tokens)
        x = x + self.conv(x)
        if self.memory is not None:
            x = x + self.memory(x)[0]
        x = x[:, -queries:]
        return self.head(x + self.down(jax.nn.silu(self.up(x))))


class Learner:
    def __init__(self, start: _torch_model.Model) -> None:
        memory = None if start.memory is None else dataclasses.asdict(start.memory.settings)
        graph, self._params = nnx.split(parity.copy_weights(start, Model(memory, nnx.Rngs(0))))
        self._opt_state = _ADAM.init(self._params)

        def logits(params: Any, batch: Batch) -> Any:
            return nnx.merge(graph, params)(batch.tokens, batch.answers.shape[1])

        def loss_fn(params: Any, batch: Batch) -> Any:
            losses = optax.softmax_cross_entropy_with_integer_labels
            return losses(logits(params, batch), batch.answers).mean()

        def step(params: Any, opt_state: Any, batch: Batch, lr: float) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
            updates, opt_state = _ADAM.update(grads, opt_state)
            return optax.tree.add_scale(params, -lr, updates), opt_state, loss

        self._logits, self._step = jax.jit(logits), jax.jit(step)

    def step(self, batch: Batch, lr: float) -> float:
        self._params, self._opt_state, loss = self._step(self._params, self._opt_state, batch, lr)
        return float(loss)

    def predict(self, batch: Batch) -> Int[np.ndarray, "B pairs"]:
        return np.asarray(self._logits(self._params, batch).argmax(axis=-1))
