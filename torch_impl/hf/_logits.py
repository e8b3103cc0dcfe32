"""Finds out by trial what a model does between its last hidden state and its logits."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._hooks import Hooks

_LARGE, _HUGE = 64.0, 1e12  # logits that show a soft cap's bend, and one that shows its height
_TOLERANCE = 1e-5


class AfterHead(NamedTuple):
    """The logits are `softcap * tanh(logit_scale * x / softcap)`, for the head's output `x`."""

    logit_scale: float
    softcap: float | None

    def __call__(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        x = x if self.logit_scale == 1 else self.logit_scale * x
        return x if self.softcap is None else self.softcap * (x / self.softcap).tanh()


class Probe(NamedTuple):
    """Three tokens' way through the model, with `ramp` put in place of the head's output."""

    hidden: Float[Tensor, "1 3 D"]
    head_input: Float[Tensor, "1 3 D"]
    head_output: Float[Tensor, "1 3 V"]
    ramp: Float[Tensor, "1 3 V"]
    logits: Float[Tensor, "1 3 V"]


@torch.no_grad()
def probe(anatomy: Anatomy) -> Probe | None:
    """None if the model does not call its head on each position."""
    seen: dict[str, Tensor] = {}

    def replace(args: Any, output: Tensor) -> Tensor:
        rising = torch.linspace(-1, 1, output.shape[-1], device=output.device) ** 3 * _LARGE
        ramp = torch.stack([rising / _LARGE, -rising, torch.full_like(rising, _HUGE)])[None]
        seen.update(head_input=args[0], head_output=output, ramp=ramp.double())
        return ramp.double() if ramp.shape == output.shape else output

    tokens = torch.tensor([[1, 0, 1]], device=anatomy.embedding.weight.device)
    with evaluating(anatomy.model), Hooks() as hooks:
        hooks.after(anatomy.decoder, lambda _, output: seen.update(hidden=output[0]))
        hooks.after(anatomy.head, replace)
        mask = torch.ones_like(tokens)
        logits = anatomy.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
    if "ramp" not in seen or not seen["ramp"].shape == seen["head_output"].shape == logits.shape:
        return None
    return Probe(**{"hidden": seen["head_input"]} | seen, logits=logits)


def after_head(found: Probe) -> AfterHead | None:
    """Each family has its own names for these two. None if they do not give the model's logits."""
    logits, ramp = found.logits[0].double(), found.ramp[0]
    highest = float(logits[2].max())
    softcap = highest if 0 < highest < _HUGE**0.5 else None
    uncapped = logits[0] if softcap is None else softcap * (logits[0] / softcap).atanh()
    settings = AfterHead(_factor(ramp[0], uncapped), softcap)
    tolerance = max(_TOLERANCE, 4 * torch.finfo(found.logits.dtype).eps)
    fits = all(_is_close(settings(ramp[row]), logits[row], tolerance) for row in (0, 1))
    return settings if fits and settings.logit_scale > 0 else None


def is_linear(head: Any, found: Probe) -> bool:
    """Whether the head's `weight` and `bias` give its output, and are all that it trains."""
    weight, bias = head.weight, getattr(head, "bias", None)
    shape = found.head_output.shape[-1], found.head_input.shape[-1]
    others = [x for x in head.parameters() if x.requires_grad and x is not weight and x is not bias]
    if weight.shape != shape or not weight.is_floating_point() or (others and weight.is_leaf):
        return False
    with torch.no_grad():
        rebuilt = torch.nn.functional.linear(found.head_input.to(weight.dtype), weight, bias)
    rounding = max(torch.finfo(x.dtype).eps for x in (rebuilt, found.head_output))
    return _is_close(rebuilt, found.head_output, max(_TOLERANCE, 4 * rounding))


def logit_settings(anatomy: Anatomy, advice: str) -> dict[str, Any]:
    """`bucket_loss`'s `logit_scale` and `softcap`, for the decoder's last hidden state.

    Raises:
        ValueError: If those two do not give the model's own logits.
    """
    found = probe(anatomy)
    if found and found.hidden.shape == found.head_input.shape and (after := after_head(found)):
        before = _factor(found.hidden, found.head_input)
        is_plain = before == 1 or getattr(anatomy.head, "bias", None) is None
        if is_plain and _is_close(before * found.hidden, found.head_input, 0.02):
            return {"logit_scale": before * after.logit_scale, "softcap": after.softcap}
    raise ValueError(
        f"a {anatomy.config.model_type} model changes its logits by more than a scale and a soft cap; "
        f"{advice}"
    )


def _factor(x: Tensor, y: Tensor) -> float:
    """The `c` for which `c * x` is nearest to `y`; 1 if `x` is 0."""
    x, y = x.double().flatten(), y.double().flatten()
    return 1.0 if torch.equal(x, y) or not x.any() else float(x @ y / (x @ x))


def _is_close(x: Tensor, y: Tensor, tolerance: float) -> bool:
    return bool((x - y).abs().max() <= tolerance * y.abs().max())
