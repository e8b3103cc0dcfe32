"""The reads of one pass, the policy's choice among them, and the losses that train both."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_impl.hf._memory.meaning._head import Head
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.memory import policy_loss
from twinspec.distill import NO_LABEL

_MIN_NLL_SAVING = 5.0  # above this, a position counts as one that the memory answers
# `policy_loss` favours the action that is most often best, however badly it fails elsewhere. So the
# main term is the expected regret, and `policy_loss` only keeps the policy from collapsing early.
_TARGET_WEIGHT = 1 / 8


def read_actions(stores: Sequence[str]) -> dict[str, list[bool]]:
    """Maps the name of each action to a mask of the stores that it reads."""
    single = {name: [name == other for other in stores] for name in stores}
    combined = {"all": [True] * len(stores)} if len(stores) > 1 else {}
    return {"none": [False] * len(stores)} | single | combined


class Reading(NamedTuple):
    """One pass: the gated reads (`additions`) of the named `stores`, and the policy's `logits`.

    The policy learns through `logits`, and chooses by `preferences`, from which the margin is taken.
    """

    stores: Sequence[str]
    hidden: Float[Tensor, "B T D"]
    additions: Float[Tensor, "B T stores D"]
    logits: Float[Tensor, "B T actions"]
    preferences: Float[Tensor, "B T actions"]

    def chosen(self, *, detached: bool) -> Float[Tensor, "B T D"]:
        """Returns the hidden states plus the reads of the policy's top action.

        Training detaches the reads. The stores then learn only from their own losses, which the
        policy's mistakes do not affect.
        """
        taken = self._action_masks()[self.preferences.argmax(-1)]
        additions = self.additions.detach() if detached else self.additions
        return self.hidden + (taken[..., None] * additions).sum(2).to(self.hidden.dtype)

    def score(self, head: Head, labels: Int[Tensor, "B T"]) -> "Scores":
        scored = labels[:, 1:] != NO_LABEL
        hidden, additions, logits, preferences = (x[:, :-1][scored] for x in self[1:])
        states = hidden[:, None] + (self._action_masks() @ additions).to(hidden.dtype)
        chosen = self.chosen(detached=True)[:, :-1][scored]
        candidates = torch.cat([states, chosen[:, None]], 1)
        nll = head.nll(candidates, labels[:, 1:][scored][:, None].expand(candidates.shape[:2]))
        actions = list(read_actions(self.stores))
        return Scores(actions, states, logits, preferences, nll[:, :-1], nll[:, -1])

    def _action_masks(self) -> Float[Tensor, "actions stores"]:
        return self.additions.new_tensor(list(read_actions(self.stores).values()))


class Scores(NamedTuple):
    """The hidden state and the NLL under each action, at each position that predicts a label."""

    actions: list[str]
    states: Float[Tensor, "N actions D"]
    logits: Float[Tensor, "N actions"]
    preferences: Float[Tensor, "N actions"]
    nll: Float[Tensor, "N actions"]
    chosen_nll: Float[Tensor, "N"]

    def losses(self, head: Head, settings: AttachSettings) -> dict[str, Float[Tensor, ""]]:
        """Returns the mean losses. Each action that reads has its own, so that every store trains.

        Those losses give most weight to the positions where some read lowers the NLL a lot. The
        stores therefore learn above all to answer, and the policy decides when not to read.
        """
        count, nll = max(1, len(self.nll)), self.nll.detach()
        is_answered = (nll[:, 0] - nll[:, 1:].amin(1) - _MIN_NLL_SAVING).sigmoid()
        weights = is_answered + settings.unanswered_weight * (1 - is_answered)
        sums = {"supervised": self.chosen_nll.sum()}
        sums |= {
            f"read_{x}": weights @ self.nll[:, index]
            for index, x in enumerate(self.actions)
            if index
        }
        if {"adapter", "all"} <= set(self.actions):
            student, teacher = (self.states[:, self.actions.index(x)] for x in ("adapter", "all"))
            sums["distillation"] = head.distil(student, teacher, weights)
        costs = settings.read_cost * (torch.arange(len(self.actions), device=self.nll.device) > 0)
        costs = nll + costs
        policy = policy_loss(self.logits, costs, temperature=settings.policy_temperature)
        regret = (self.logits.softmax(1) * (costs - costs.amin(1, keepdim=True))).sum()
        means = {name: x / count for name, x in sums.items()}
        return means | {"policy": regret / count + _TARGET_WEIGHT * policy.loss}
