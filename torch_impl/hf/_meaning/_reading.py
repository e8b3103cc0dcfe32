"""One pass's reads, the policy's choice among them, and the losses that train both."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_impl.hf._meaning._head import Head
from torch_impl.hf._settings import AttachSettings
from torch_impl.memory import policy_loss
from twinspec.distill import NO_LABEL

_WORTHWHILE = 5.0  # a saving in NLL past which a position counts as one that the memory answers
# The policy's target favours the action that is most often best, however badly it fails. So most of
# its loss is its expected regret, and the target keeps it from settling too early.
_TARGET_WEIGHT = 1 / 8


def actions_of(stores: Sequence[str]) -> dict[str, list[bool]]:
    """By name, the stores that each action reads."""
    alone = {name: [name == other for other in stores] for name in stores}
    together = {"all": [True] * len(stores)} if len(stores) > 1 else {}
    return {"none": [False] * len(stores)} | alone | together


class Reading(NamedTuple):
    """`additions` are the gated reads, and `logits` the policy's. `stores` names the former."""

    stores: Sequence[str]
    hidden: Float[Tensor, "B T D"]
    additions: Float[Tensor, "B T stores D"]
    logits: Float[Tensor, "B T actions"]

    def chosen(self, *, detached: bool) -> Float[Tensor, "B T D"]:
        """The hidden states, with what the likeliest action reads.

        With labels the stores learn from their own losses alone, which the policy's mistakes do not blur.
        """
        taken = self._table()[self.logits.argmax(-1)]
        additions = self.additions.detach() if detached else self.additions
        return self.hidden + (taken[..., None] * additions).sum(2).to(self.hidden.dtype)

    def score(self, head: Head, labels: Int[Tensor, "B T"]) -> "Scores":
        scored = labels[:, 1:] != NO_LABEL
        hidden, additions, logits = (x[:, :-1][scored] for x in self[1:])
        states = hidden[:, None] + (self._table() @ additions).to(hidden.dtype)
        chosen = self.chosen(detached=True)[:, :-1][scored]
        every = torch.cat([states, chosen[:, None]], 1)
        nll = head.nll(every, labels[:, 1:][scored][:, None].expand(every.shape[:2]))
        return Scores(list(actions_of(self.stores)), states, logits, nll[:, :-1], nll[:, -1])

    def _table(self) -> Float[Tensor, "actions stores"]:
        return self.additions.new_tensor(list(actions_of(self.stores).values()))


class Scores(NamedTuple):
    """At each position whose next token is a label: the hidden state and its NLL under each action."""

    actions: list[str]
    states: Float[Tensor, "N actions D"]
    logits: Float[Tensor, "N actions"]
    nll: Float[Tensor, "N actions"]
    chosen_nll: Float[Tensor, "N"]

    def losses(self, head: Head, settings: AttachSettings) -> dict[str, Float[Tensor, ""]]:
        """Means over those positions. Each way of reading has its own, so that none is starved.

        Those count a position as far as some read helps much there. A store thus learns to
        answer, and leaves it to the policy to keep quiet.
        """
        count, nll = max(1, len(self.nll)), self.nll.detach()
        is_worth = (nll[:, 0] - nll[:, 1:].amin(1) - _WORTHWHILE).sigmoid()
        sums = {"supervised": self.chosen_nll.sum()}
        sums |= {f"read_{x}": is_worth @ self.nll[:, at] for at, x in enumerate(self.actions) if at}
        if {"adapter", "all"} <= set(self.actions):
            student, teacher = (self.states[:, self.actions.index(x)] for x in ("adapter", "all"))
            sums["distillation"] = head.distil(student, teacher, is_worth)
        costs = settings.read_cost * (torch.arange(len(self.actions), device=self.nll.device) > 0)
        costs = nll + costs
        policy = policy_loss(self.logits, costs, temperature=settings.policy_temperature)
        regret = (self.logits.softmax(1) * (costs - costs.amin(1, keepdim=True))).sum()
        means = {name: x / count for name, x in sums.items()}
        return means | {"policy": regret / count + _TARGET_WEIGHT * policy.loss}
