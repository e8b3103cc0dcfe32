"""Detects, by a short forward pass, how a model turns its last hidden states into logits."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.devices import float64_device
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._layout import ModelLayout

# Logits up to `_LARGE` show the curve of a soft cap, and `_HUGE` saturates it.
_LARGE, _HUGE = 64.0, 1e12
_TOLERANCE = 1e-5


class LogitTransform(NamedTuple):
    """The logits are `softcap * tanh(logit_scale * x / softcap)`, for the head's output `x`."""

    logit_scale: float
    softcap: float | None

    def __call__(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        x = x if self.logit_scale == 1 else self.logit_scale * x
        return x if self.softcap is None else self.softcap * (x / self.softcap).tanh()


class Probe(NamedTuple):
    """The activations of three tokens, with the head's output replaced by the known `ramp`.

    They are on the CPU, since the model may span several devices, or be on one without float64.
    """

    hidden: Float[Tensor, "1 3 D"]
    head_input: Float[Tensor, "1 3 D"]
    head_output: Float[Tensor, "1 3 V"]
    ramp: Float[Tensor, "1 3 V"]
    logits: Float[Tensor, "1 3 V"]


@torch.no_grad()
def probe(layout: ModelLayout) -> Probe | None:
    """Runs the probe. Returns None if the model does not call its head on every position."""
    captured: dict[str, Tensor] = {}

    def replace(args: Any, output: Tensor) -> Tensor:
        rising = torch.linspace(-1, 1, output.shape[-1], device=output.device) ** 3 * _LARGE
        ramp = torch.stack([rising / _LARGE, -rising, torch.full_like(rising, _HUGE)])[None]
        ramp = ramp.double() if float64_device(ramp.device) == ramp.device else ramp
        captured.update(head_input=args[0], head_output=output, ramp=ramp)
        return ramp if ramp.shape == output.shape else output

    tokens = torch.tensor([[1, 0, 1]], device=layout.device)
    with evaluating(layout.model), Hooks() as hooks:
        hooks.after(layout.decoder, lambda _, output: captured.update(hidden=output[0]))
        hooks.after(layout.head, replace)
        mask = torch.ones_like(tokens)
        logits = layout.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
    if (
        "ramp" not in captured
        or not captured["ramp"].shape == captured["head_output"].shape == logits.shape
    ):
        return None
    captured = {"hidden": captured["head_input"], "logits": logits} | captured
    return Probe(**{name: x.cpu() for name, x in captured.items()})


def fit_logit_transform(trace: Probe) -> LogitTransform | None:
    """Fits a scale and a soft cap, or returns None if they do not reproduce the model's logits.

    They are not read from the config, because each model family has its own names for them.
    """
    logits, ramp = trace.logits[0].double(), trace.ramp[0].double()
    highest = float(logits[2].max())
    softcap = highest if 0 < highest < _HUGE**0.5 else None
    uncapped = logits[0] if softcap is None else softcap * (logits[0] / softcap).atanh()
    transform = LogitTransform(_least_squares_scale(ramp[0], uncapped), softcap)
    tolerance = max(_TOLERANCE, 4 * torch.finfo(trace.logits.dtype).eps)
    fits = all(_is_close(transform(ramp[row]), logits[row], tolerance) for row in (0, 1))
    return transform if fits and transform.logit_scale > 0 else None


def is_linear(head: Any, trace: Probe) -> bool:
    """Returns whether `weight` and `bias` give the head's output, and are all that it trains."""
    weight, bias = head.weight, getattr(head, "bias", None)
    if weight.is_meta:
        raise ValueError("the model's head is offloaded; give it a device in device_map")
    shape = trace.head_output.shape[-1], trace.head_input.shape[-1]
    others = [x for x in head.parameters() if x.requires_grad and x is not weight and x is not bias]
    if weight.shape != shape or not weight.is_floating_point() or (others and weight.is_leaf):
        return False
    with torch.no_grad():
        rebuilt = torch.nn.functional.linear(trace.head_input.to(weight), weight, bias).cpu()
    rounding = max(torch.finfo(x.dtype).eps for x in (rebuilt, trace.head_output))
    return _is_close(rebuilt, trace.head_output, max(_TOLERANCE, 4 * rounding))


def logit_settings(layout: ModelLayout, hint: str) -> dict[str, Any]:
    """Returns `bucket_loss`'s `logit_scale` and `softcap` for the decoder's last hidden states.

    Raises:
        ValueError: If those two do not reproduce the model's logits. `hint` ends the message.
    """
    trace = probe(layout)
    if (
        trace
        and trace.hidden.shape == trace.head_input.shape
        and (transform := fit_logit_transform(trace))
    ):
        input_scale = _least_squares_scale(trace.hidden, trace.head_input)
        commutes = input_scale == 1 or getattr(layout.head, "bias", None) is None
        if commutes and _is_close(input_scale * trace.hidden, trace.head_input, 0.02):
            return {
                "logit_scale": input_scale * transform.logit_scale,
                "softcap": transform.softcap,
            }
    raise ValueError(
        f"a {layout.config.model_type} model changes its logits by more than a scale and a soft cap; "
        f"{hint}"
    )


def _least_squares_scale(x: Tensor, y: Tensor) -> float:
    """Returns the `c` that minimises `norm(c * x - y)`, or 1 if `x` is 0."""
    x, y = x.double().flatten(), y.double().flatten()
    return 1.0 if torch.equal(x, y) or not x.any() else float(x @ y / (x @ x))


def _is_close(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return bool((x - y).abs().max() <= tolerance * y.abs().max())
