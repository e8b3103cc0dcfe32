"""A model's next-token losses at any last hidden state, computed by `bucket_loss`."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_impl.distill import bucket_loss
from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._logits import LogitTransform
from torch_impl.hf._top_k import chunked_top_k

_TOP_K = 20


class Head:
    def __init__(self, layout: ModelLayout, logit_settings: dict[str, Any]) -> None:
        self._weight, self._bias = layout.head.weight, getattr(layout.head, "bias", None)
        self._settings, self._rows = logit_settings, layout.head_rows

    def nll(self, hidden: Float[Tensor, "*n D"], labels: Int[Tensor, "*n"]) -> Float[Tensor, "*n"]:
        return self._loss(hidden, None, labels=labels, reduction="none")

    def negative_gradient(
        self, hidden: Float[Tensor, "B T D"], labels: Int[Tensor, "B T"], mask: Bool[Tensor, "B T"]
    ) -> Float[Tensor, "B T D"]:
        """Returns `-dNLL/dhidden` for each token, divided by the std of its label's embedding."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf, labels, mask = (x.detach().clone() for x in (hidden, labels, mask))
            options = {"labels": labels, "mask": mask, "reduction": "sum"}
            loss = self._loss(leaf.requires_grad_(), None, frozen=True, **options)
            (gradient,) = torch.autograd.grad(loss, leaf)
        std: Tensor = self._rows(labels).to(hidden.dtype).std(-1, keepdim=True)
        return -gradient / (float(self._settings["logit_scale"]) * std.clamp(min=1e-6))

    def distil(
        self,
        student: Float[Tensor, "N D"],
        teacher: Float[Tensor, "N D"],
        weights: Float[Tensor, "N"],
    ) -> Float[Tensor, ""]:
        """Returns the weighted sum of KL divergences between the predictions at two hidden states."""
        transform, vocabulary = LogitTransform(**self._settings), len(self._weight)
        target = chunked_top_k(
            teacher.to(self._weight),
            lambda rows: transform(torch.nn.functional.linear(rows, self._weight, self._bias)),
            vocabulary,
            min(_TOP_K, vocabulary - 1),
        )
        return self._loss(student, target, frozen=True, weights=weights, reduction="sum")

    def _loss(
        self, hidden: Tensor, teacher: Any, *, frozen: bool = False, **options: Any
    ) -> Tensor:
        weight = self._weight.detach() if frozen else self._weight
        bias = self._bias.detach() if frozen and self._bias is not None else self._bias
        found = bucket_loss(
            hidden.to(weight), weight, teacher, bias=bias, **self._settings, **options
        )
        return found.loss.to(hidden.device)
