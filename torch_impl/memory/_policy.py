"""A policy that chooses how to read a memory, and its loss."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from torch_impl._masks import as_mask
from torch_impl._sums import wide_dtype
from torch_impl.memory._network import unit, widen, without_autocast
from twinspec.memory import LENGTH_EPSILON, PolicyOutput, check_policy, check_policy_loss


def policy_logits(
    question: Float[Tensor, "*batch Q"],
    reads: Float[Tensor, "*batch stores D"],
    weights: Float[Tensor, "Q+2*stores+1 actions"],
) -> Float[Tensor, "*batch actions"]:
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

        >>> import torch
        >>> from torch_impl.memory import policy_logits
        >>> weights = torch.tensor([[0.0, 0.0], [0.0, 1.0], [0.0, 0.0], [2.0, 0.0]])
        >>> policy_logits(torch.ones(1), torch.full((1, 4), 3.0), weights).tolist()
        [2.0, 3.0]
    """
    check_policy(question, reads, weights)
    reads = widen(reads)
    strength = (reads.square().mean(-1) + LENGTH_EPSILON).sqrt()
    others = reads.sum(-2, keepdim=True) - reads
    agreement = (unit(reads) * unit(others)).sum(-1)
    features = torch.cat([question, strength, agreement], -1)
    dtype = torch.promote_types(features.dtype, weights.dtype)
    with without_autocast(features):
        return features.to(dtype) @ weights[:-1].to(dtype) + weights[-1]


def policy_loss(
    logits: Float[Tensor, "*batch actions"],
    nll: Float[Tensor, "*batch actions"],
    *,
    temperature: float = 1.0,
    mask: Shaped[Tensor, "*batch"] | None = None,
) -> PolicyOutput[Tensor]:
    """Trains a policy towards the actions that give the answer a low negative log-likelihood (NLL).

    With means over the unmasked questions:

        loss   = mean of KL(softmax(-nll / temperature) || softmax(logits))
        regret = mean of (nll[argmax(logits)] - min(nll))

    Args:
        logits: The policy's scores, `[..., actions]`, from `policy_logits` or any other model.
        nll: The answer's NLL under each action, in the same shape. It gets no gradient.
        temperature: Softens the target. Towards 0, the target is the best action alone.
        mask: `[...]`, 1 for the questions that count. Elsewhere the inputs may hold anything.

    Returns:
        A `PolicyOutput`, with the loss, the regrets and how often each action is chosen.

    Examples:
        The policy prefers the second action, whose NLL is higher by 3.

        >>> import torch
        >>> from torch_impl.memory import policy_loss
        >>> out = policy_loss(torch.tensor([[0.0, 1.0]]), nll=torch.tensor([[2.0, 5.0]]))
        >>> round(out.loss.item(), 3), out.regret.item()
        (1.075, 3.0)
    """
    check_policy_loss(logits, nll, mask, temperature)
    actions, dtype = logits.shape[-1], torch.promote_types(wide_dtype(logits.dtype), nll.dtype)
    mask = torch.ones_like(nll[..., 0], dtype=torch.bool) if mask is None else as_mask("mask", mask)
    valid = mask.reshape(-1, 1)
    logits, nll = (
        torch.where(valid, x.reshape(-1, actions).to(dtype), 0) for x in (logits, nll.detach())
    )
    divergence = F.kl_div(logits.log_softmax(1), (-nll / temperature).softmax(1), reduction="sum")
    regrets, chosen = nll - nll.amin(1, keepdim=True), logits.argmax(1, keepdim=True)
    is_chosen = (chosen == torch.arange(actions, device=chosen.device)) & valid
    sums = (
        divergence,
        regrets.gather(1, chosen).sum(),
        regrets.sum(0),
        is_chosen.sum(0, dtype=dtype),
    )
    return PolicyOutput(*(x / valid.sum().clamp(min=1) for x in sums))
