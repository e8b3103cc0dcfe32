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
    """Scores the ways of reading a memory, from a question and what each store has read for it.

    An action is a way of reading, such as no store, one store or all of them. The policy is linear, and
    does not see the answer. For each store `s`:

        strength_s  = root mean square of reads_s
        agreement_s = cosine(reads_s, sum of the other stores' reads)
        logits      = [question, strength, agreement, 1] @ weights

    Args:
        question: The question's features, `[..., Q]`.
        reads: Each store's read, `[..., stores, D]`.
        weights: The policy's parameters, `[Q + 2 * stores + 1, actions]`. The last row is the bias.

    Returns:
        The logits, as `[..., actions]` in at least float32.

    Examples:
        The first action has only a bias of 2, and the second is scored by the one store's strength.

        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import policy_logits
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
    """Trains a policy towards the actions that give the answer a low negative log-likelihood (NLL).

    With means over the unmasked questions:

        loss   = mean of KL(softmax(-nll / temperature) || softmax(logits))
        regret = mean of (nll[argmax(logits)] - min(nll))

    Args:
        logits: The policy's scores, `[..., actions]`, from `policy_logits` or any other model.
        nll: The answer's NLL under each action, in the same shape. It gets no gradient.
        temperature: Softens the target. Towards 0, the target is the best action alone.
            It is static under `jit`.
        mask: `[...]`, 1 for the questions that count. Elsewhere the inputs may hold anything.

    Returns:
        A `PolicyOutput`, with the loss, the regrets and how often each action is chosen.

    Examples:
        The policy prefers the second action, whose NLL is higher by 3.

        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import policy_loss
        >>> out = policy_loss(jnp.array([[0.0, 1.0]]), nll=jnp.array([[2.0, 5.0]]))
        >>> round(out.loss.item(), 3), out.regret.item()
        (1.075, 3.0)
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
