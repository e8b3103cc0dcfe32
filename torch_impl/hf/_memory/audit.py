"""Reports which parameters have gradients, and whether those are finite."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.devices import to_float64


def audit(model: Any) -> dict[str, dict[str, Any]]:
    """Returns parameter counts and gradient norms for each store, for LoRA and for the base model."""
    parts: dict[str, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        parts[_part_name(name)][name] = parameter
    return {part: _metrics(parameters) for part, parameters in parts.items()}


def _part_name(name: str) -> str:
    if name.startswith("stores."):
        return name.split(".")[1]
    return "lora" if "lora_" in name else "base"


def _metrics(parameters: dict[str, nn.Parameter]) -> dict[str, Any]:
    trainable = {name: x for name, x in parameters.items() if x.requires_grad}
    norms = {
        name: 0.0 if x.grad is None else to_float64(x.grad).norm().item()
        for name, x in trainable.items()
    }
    return {
        "parameters": sum(x.numel() for x in parameters.values()),
        "trainable": sum(x.numel() for x in trainable.values()),
        "with_gradient": sum(x.numel() for name, x in trainable.items() if norms[name]),
        "gradient_norm": sum(norm**2 for norm in norms.values()) ** 0.5,
        "without_gradient": [name for name, norm in norms.items() if not norm],
    }


class GradientMonitor:
    """Checks each gradient as it is accumulated, before clipping spreads one NaN to all of them."""

    def __init__(self, model: nn.Module) -> None:
        self._finite: dict[str, Tensor] = {}
        self._handles = [
            x.register_post_accumulate_grad_hook(functools.partial(self._record, name))
            for name, x in model.named_parameters()
            if x.requires_grad
        ]

    def pop_non_finite(self) -> list[str]:
        """Returns the parameters with a non-finite gradient since the last call, in backward order."""
        names, flags = list(self._finite), list(self._finite.values())
        self._finite.clear()
        finite = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []
        return [name for name, is_finite in zip(names, finite, strict=True) if not is_finite]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _record(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._finite[name] = parameter.grad.isfinite().all()


def outside_graph(module: nn.Module) -> list[str]:
    """Returns the trainable parameters whose gradient is None. `audit` also lists those at 0."""
    return [name for name, x in module.named_parameters() if x.requires_grad and x.grad is None]
