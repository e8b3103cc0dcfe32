"""Finds out what a model does between its last hidden state and its logits."""

from typing import Any

import torch
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.hf._anatomy import Anatomy

_SMALL, _LARGE = 8.0, 64.0  # logits that no soft cap saturates, and those that show one


def logit_settings(anatomy: Anatomy) -> dict[str, Any]:
    """`bucket_loss`'s `logit_scale` and `softcap`. Each family has its own name for a scale, so it is tried.

    Raises:
        ValueError: If those two do not give the model's own logits.
    """
    softcap = getattr(anatomy.config, "final_logit_softcapping", None)
    hidden, given, raw, logits = _one_token(anatomy)
    if logits.shape == raw.shape and hidden.shape == given.shape:
        before = _factor(hidden, given)
        small = raw.abs() <= _SMALL
        after = _factor(
            raw[small], (logits if softcap is None else softcap * (logits / softcap).atanh())[small]
        )
        capped = after * raw if softcap is None else softcap * (after * raw / softcap).tanh()
        is_plain = before == 1 or getattr(anatomy.head, "bias", None) is None
        if is_plain and _is_close(before * hidden, given) and _is_close(capped, logits):
            return {"logit_scale": before * after, "softcap": softcap}
    raise ValueError(
        f"a {anatomy.config.model_type} model changes its logits by more than a scale and a soft cap; "
        "leave adapter out of stores"
    )


@torch.no_grad()
def _one_token(anatomy: Anatomy) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last hidden state, what the head gets, a ramp in place of the head's output, and the logits."""
    seen: dict[str, Tensor] = {}

    def record(_: Any, args: Any, output: Any) -> None:
        seen["hidden"] = output[0]

    def ramp(_: Any, args: Any, output: Tensor) -> Tensor:
        values = torch.linspace(-1, 1, output.shape[-1], dtype=torch.float64) ** 3 * _LARGE
        seen["given"], seen["raw"] = args[0], values.to(output.device).expand(output.shape)
        return seen["raw"].clone()

    token = torch.ones(1, 1, dtype=torch.long, device=anatomy.embedding.weight.device)
    with (
        evaluating(anatomy.model),
        anatomy.decoder.register_forward_hook(record),
        anatomy.head.register_forward_hook(ramp),
    ):
        logits = anatomy.model(input_ids=token, use_cache=False).logits
    return seen["hidden"], seen["given"], seen["raw"], logits.double()


def _factor(x: Tensor, y: Tensor) -> float:
    """The `c` for which `c * x` is nearest to `y`; 1 if `x` is 0."""
    x, y = x.double().flatten(), y.double().flatten()
    return 1.0 if torch.equal(x, y) or not x.any() else float(x @ y / (x @ x))


def _is_close(x: Tensor, y: Tensor) -> bool:
    return bool((x - y).abs().max() <= 0.02 * y.abs().max())
