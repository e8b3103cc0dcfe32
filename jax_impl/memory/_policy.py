"""A policy that chooses how to read a memory, and its loss."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, Shaped

from jax_impl._dtypes import wide_dtype
from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._network import unit
from twinspec.memory import LENGTH_EPSILON, PolicyOutput, check_policy, check_policy_loss


def policy_logits(
    question: Float[Array, "*batch Q"],
    reads: Float[Array, "*batch stores D"],
    weights: Float[Array, "Q+2*stores+1 actions"],
) -> Float[Array, "*batch actions"]:
    """A linear policy's scores for each action, from a question and what each store has read for it.

        strength_s  = root mean square of reads_s
        agreement_s = cosine(reads_s, sum of the other stores' reads)
        logits      = [question, strength, agreement, 1] @ weights

    Example:
        >>> weights = jnp.array([[0.0, 0.0], [0.0, 1.0], [0.0, 0.0], [2.0, 0.0]])
        >>> policy_logits(jnp.ones(1), jnp.full((1, 4), 3.0), weights).tolist()
        [2.0, 3.0]
    """
    check_policy(question, reads, weights)
    dtype = wide_dtype(question, reads, weights)
    question, reads, weights = (jnp.asarray(x, dtype) for x in (question, reads, weights))
    strength = jnp.sqrt(jnp.mean(reads * reads, axis=-1) + LENGTH_EPSILON)
    others = jnp.sum(reads, axis=-2, keepdims=True) - reads
    agreement = jnp.vecdot(unit(reads), unit(others))
    one = jnp.ones((*question.shape[:-1], 1), dtype)
    return jnp.concatenate([question, strength, agreement, one], axis=-1) @ weights


def policy_loss(
    logits: Float[Array, "*batch actions"],
    nll: Float[Array, "*batch actions"],
    *,
    temperature: float = 1.0,
    mask: Shaped[Array, "*batch"] | None = None,
) -> PolicyOutput[Array]:
    """Train a policy towards the actions that give the answer a low NLL.

        loss   = mean of KL(softmax(-nll / temperature) || softmax(logits))
        regret = mean of nll[argmax(logits)] - min(nll)

    Example:
        >>> out = policy_loss(jnp.array([[0.0, 1.0]]), jnp.array([[2.0, 5.0]]))
        >>> out.regret.item(), out.fixed_regret.tolist(), out.shares.tolist()
        (3.0, [0.0, 3.0], [0.0, 1.0])

    Args:
        nll: The answer's negative log-likelihood under each action. It gets no gradient.
        temperature: Towards 0, the target is the best action alone. It is static.
        mask: 1 where a question valid. Elsewhere the inputs may hold anything.
    """
    check_policy_loss(logits, nll, mask, temperature)
    actions, dtype = logits.shape[-1], wide_dtype(logits, nll)
    nll = nan_if_bad(jax.lax.stop_gradient(nll), mask)
    mask = jnp.ones(logits.shape[:-1], bool) if mask is None else as_mask("mask", mask)
    valid = jnp.reshape(mask, (-1, 1))
    logits, nll = (
        jnp.where(valid, jnp.asarray(x, dtype).reshape(-1, actions), 0) for x in (logits, nll)
    )

    def mean(x: Float[Array, "questions actions"]) -> Float[Array, "actions"]:
        return jnp.sum(x, axis=0, where=valid) / jnp.maximum(valid.sum(), 1).astype(dtype)

    target = jax.nn.softmax(-nll / temperature)
    divergence = mean(xlogy(target, target) - target * jax.nn.log_softmax(logits)).sum()
    regrets = nll - nll.min(axis=1, keepdims=True)
    is_chosen = jax.nn.one_hot(logits.argmax(axis=1), actions, dtype=dtype)
    regret = mean(jnp.where(is_chosen > 0, regrets, 0)).sum()
    return PolicyOutput(divergence, regret, mean(regrets), mean(is_chosen))
