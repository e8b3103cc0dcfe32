"""The draft head in torch, and its training."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu

from experiments.distill_draft._data import DRAFT_LENGTH, Context, DraftBatch
from experiments.distill_draft._head import ADAM_EPSILON, LEARNING_RATE_SCALES, Frozen, Weights
from torch_impl.distill import DRAFT_POSITION_WEIGHTS, MarkovBias, bucket_loss, restrict_vocabulary


def on_device(array: Any) -> Tensor:
    return torch.as_tensor(array, device="cuda" if torch.cuda.is_available() else "cpu")


class TorchHead:
    def __init__(self, weights: Mapping[str, Any], frozen: Frozen) -> None:
        self.weights = {name: on_device(array) for name, array in weights.items()}
        self.frozen = Frozen(*map(on_device, frozen))
        self.matrix = self.frozen.table[self.frozen.kept]

    def start(self, hidden: Float[Tensor, "*batch D"]) -> Float[Tensor, "*batch D"]:
        return torch.div(hidden - self.frozen.mean, self.frozen.std)

    def advance(
        self, state: Float[Tensor, "*batch D"], context: Context
    ) -> tuple[Float[Tensor, "*batch D"], Float[Tensor, "*batch D"]]:
        """The next state, and the draft that goes into the logits."""
        w, table, width = self.weights, self.frozen.table, state.shape[-1]
        copied = table[context.copied] * (context.matched > 0)[..., None]
        state = state + table[context.previous] @ w["token"] + copied @ w["copy"]
        state = state + embedding(context.matched, w["match"])
        x = rms_norm(state, [width], eps=1e-6)
        state = state + (silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]
        x = rms_norm(state, [width], eps=1e-6)
        return state, x @ w["read"] + (x @ w["trust"]) * copied / width

    def drafts(self, hidden: Float[Tensor, "B D"], context: Context) -> Float[Tensor, "B 5 D"]:
        """Returns the drafts under teacher forcing."""
        state, drafts = self.start(hidden), []
        for position in range(DRAFT_LENGTH):
            state, draft = self.advance(state, Context(*(x[:, position] for x in context)))
            drafts.append(draft)
        return torch.stack(drafts, 1)

    def markov(self, context: Context) -> MarkovBias[Tensor]:
        rows = self.frozen.kept_index[context.previous] + 1
        return MarkovBias(self.weights["embed"], self.weights["proj"], rows)

    def logits(
        self, draft: Float[Tensor, "*batch D"], context: Context
    ) -> Float[Tensor, "*batch V_kept"]:
        embed, proj, rows = self.markov(context)
        return linear(draft, self.matrix, self.weights["bias"]) + linear(embed[rows], proj)


class TorchTrainer:
    def __init__(self, weights: Weights, frozen: Frozen, objective: Any) -> None:
        trained = {name: on_device(a).clone().requires_grad_() for name, a in weights.items()}
        self._head, self._objective = TorchHead(trained, frozen), objective
        groups = [
            {"params": [trained[name]], "scale": s} for name, s in LEARNING_RATE_SCALES.items()
        ]
        self._optimizer = torch.optim.Adam(groups, eps=ADAM_EPSILON, fused=True)

    def step(self, batch: DraftBatch, learning_rate: float) -> float:
        head, distilling = self._head, self._objective != "labels"
        context = Context(*map(on_device, batch.context))
        labels = head.frozen.kept_index[on_device(batch.labels)]
        loss = bucket_loss(
            head.drafts(on_device(batch.hidden), context),
            head.matrix,
            restrict_vocabulary(batch.teacher, head.frozen.kept) if distilling else None,
            markov=head.markov(context),
            bias=head.weights["bias"],
            labels=labels.masked_fill(labels < 0, -100),
            weights=DRAFT_POSITION_WEIGHTS,
            divergence=self._objective if distilling else "kl",
        ).loss
        self._optimizer.zero_grad()
        loss.backward()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["scale"]
        self._optimizer.step()
        return loss.item()

    def weights(self) -> Weights:
        return {name: tensor.numpy(force=True) for name, tensor in self._head.weights.items()}
