"""What each part of a model has for gradients."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn


def audit(model: Any) -> dict[str, dict[str, Any]]:
    """For each store, LoRA and the base: counts of numbers, the gradient's norm, and what lacks one."""
    parts: dict[str, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        parts[_part_of(name)][name] = parameter
    return {part: _figures(parameters) for part, parameters in parts.items()}


def _part_of(name: str) -> str:
    if name.startswith("stores."):
        return name.split(".")[1]
    return "lora" if "lora_" in name else "base"


def _figures(parameters: dict[str, nn.Parameter]) -> dict[str, Any]:
    trainable = {name: x for name, x in parameters.items() if x.requires_grad}
    norms = {
        name: 0.0 if x.grad is None else x.grad.double().norm().item()
        for name, x in trainable.items()
    }
    return {
        "parameters": sum(x.numel() for x in parameters.values()),
        "trainable": sum(x.numel() for x in trainable.values()),
        "with_gradient": sum(x.numel() for name, x in trainable.items() if norms[name]),
        "gradient_norm": sum(norm**2 for norm in norms.values()) ** 0.5,
        "without_gradient": [name for name, norm in norms.items() if not norm],
    }


class GradientWatch:
    """Looks at each gradient as it arrives: clipping would spread one NaN to all of them."""

    def __init__(self, model: nn.Module) -> None:
        self._finite: dict[str, Tensor] = {}
        self._handles = [
            x.register_post_accumulate_grad_hook(functools.partial(self._note, name))
            for name, x in model.named_parameters()
            if x.requires_grad
        ]

    def faulty(self) -> list[str]:
        """The parameters with a non-finite gradient since the last call, in their order of arrival."""
        names, flags = list(self._finite), list(self._finite.values())
        self._finite.clear()
        finite = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []
        return [name for name, good in zip(names, finite, strict=True) if not good]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _note(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._finite[name] = parameter.grad.isfinite().all()


def unreached(module: nn.Module) -> list[str]:
    """The parameters outside the loss's graph. `audit` also lists those whose gradient is 0."""
    return [name for name, x in module.named_parameters() if x.requires_grad and x.grad is None]
