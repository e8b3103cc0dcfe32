"""The JAX contenders. Each job is one forward and backward pass with a frozen head."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from experiments.benchmarks._measure import Job, jax_peak_bytes
from experiments.benchmarks.bucket_loss._problem import Batch, Weights
from jax_impl.distill import MarkovBias, TeacherTopK, bucket_loss

Loss = Callable[[Weights, Batch], Float[Array, ""]]


def make_jobs(
    weights: Weights, batches: Mapping[str, Batch], dtype: str = "float32"
) -> dict[str, Job]:
    weights, batches = jax.device_put((weights, dict(batches)))
    weights = jax.tree.map(lambda x: x.astype(dtype), weights)
    batches = {name: x._replace(hidden=x.hidden.astype(dtype)) for name, x in batches.items()}
    batch = batches["bucket"]

    def compiled(step: Callable[[Weights, Batch], Any], batch: Batch) -> Job:
        return partial(jax.jit(step).lower(weights, batch).compile(), weights, batch)

    jobs = {
        f"floor, {chunks} chunks": compiled(partial(_floor, chunks=chunks), batch)
        for chunks in (1, 2, 8 if len(batch.hidden) % 5 else 5)
    }
    jobs |= {name: compiled(partial(_step, _bucket), variant) for name, variant in batches.items()}
    return jobs | {"dense": compiled(partial(_step, _dense), batch)}


def peak_bytes(job: Any) -> int:
    return jax_peak_bytes(job.func)


def _step(loss: Loss, weights: Weights, batch: Batch) -> Any:
    def of_trained(hidden: Array, embed: Array, proj: Array) -> Float[Array, ""]:
        return loss(Weights(weights.head, embed, proj), batch._replace(hidden=hidden))

    return jax.value_and_grad(of_trained, (0, 1, 2))(batch.hidden, weights.embed, weights.proj)


def _bucket(weights: Weights, batch: Batch) -> Float[Array, ""]:
    teacher = TeacherTopK(batch.ids, batch.logp, batch.tail_mass)
    markov = MarkovBias(weights.embed, weights.proj, batch.previous)
    return bucket_loss(batch.hidden, weights.head, teacher, markov=markov, mask=batch.mask).loss


def _dense(weights: Weights, batch: Batch) -> Float[Array, ""]:
    logits = batch.hidden @ weights.head.T + weights.embed[batch.previous] @ weights.proj.T
    log_q = jax.nn.log_softmax(logits.astype(jnp.float32))
    slots = jnp.arange(len(log_q))[:, None], batch.ids
    tail = jax.nn.logsumexp(log_q.at[slots].set(-jnp.inf), axis=-1)
    top_terms = (jnp.exp(batch.logp) * (batch.logp - log_q[slots])).sum(-1)
    tail_term = batch.tail_mass * (jnp.log(batch.tail_mass) - tail)
    loss: Float[Array, ""] = (top_terms + tail_term).mean()
    return loss


def _floor(weights: Weights, batch: Batch, chunks: int) -> Any:
    """The five matrix products, with nothing in between."""

    def multiply(d_proj: Array, piece: tuple[Array, Array]) -> Any:
        hidden, rows = piece
        logits = hidden @ weights.head.T + rows @ weights.proj.T
        d_proj += jnp.einsum("cv,cr->vr", logits, rows)
        return d_proj, (logits @ weights.head, logits @ weights.proj)

    features = batch.hidden, weights.embed[batch.previous]
    pieces = jax.tree.map(lambda array: array.reshape(chunks, -1, array.shape[-1]), features)
    return jax.lax.scan(multiply, jnp.zeros_like(weights.proj), pieces)
