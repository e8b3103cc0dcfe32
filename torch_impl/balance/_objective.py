"""One micro-batch's losses: their values, and what to differentiate."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinspec.balance import LossTerm, OptionalLoss, check_losses

Losses = Mapping[str, Tensor | float | OptionalLoss | None]


class Objective:
    """A target is a normalised loss times the scaler's scale, or None if it is a constant."""

    def __init__(
        self,
        losses: Losses,
        terms: Sequence[LossTerm],
        active: Sequence[bool],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        check_losses(terms, losses, active)
        self.losses = {name: if_present(loss) for name, loss in losses.items()}
        for name, loss in self.losses.items():
            if type(loss).__module__.startswith("jax"):
                raise TypeError(
                    f"the loss {name!r} is a JAX array, which torch cannot differentiate; "
                    "compute it in torch, or pass float(loss) if it is a constant"
                )
        self._losses = [self.losses.get(term.name) for term in terms]
        self.given = [loss is not None for loss in self._losses]
        self._terms, self._scaler = terms, scaler
        self._active = [index for index, is_active in enumerate(active) if is_active]

    def values(self) -> list[float]:
        """The raw losses, 0 where there is none, in one transfer."""
        tensors = [loss for loss in self._losses if isinstance(loss, Tensor)]
        tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
        if len({tensor.device for tensor in tensors}) > 1:
            tensors = [tensor.to(tensors[0].device) for tensor in tensors]
        with torch.no_grad():
            values = iter(torch.stack(tensors).tolist() if tensors else ())
        given = [next(values) if isinstance(x, Tensor) else x for x in self._losses]
        return [0.0 if x is None else float(x) for x in given]

    def per_loss(self) -> list[Tensor | None]:
        """A target for each active term."""
        return [self._target({index: 1.0}) for index in self._active]

    def summed(self, weights: Sequence[float]) -> Tensor | None:
        return self._target({index: weights[index] for index in self._active})

    def _target(self, weights: Mapping[int, float]) -> Tensor | None:
        total = None
        for index, weight in weights.items():
            loss, factor = self._losses[index], weight / self._terms[index].scale
            if isinstance(loss, Tensor) and loss.requires_grad:
                if loss.itemsize < 4:
                    loss = loss.float()
                part = loss if factor == 1 else loss * factor
                total = part if total is None else total + part
        return self._scaler.scale(total) if self._scaler and total is not None else total


def if_present(loss: Any) -> Any:
    if isinstance(loss, OptionalLoss):
        return loss.value if loss.present else None
    return loss
