"""The checks and errors of the token loss and of a `Learner`."""

import math
from collections.abc import Mapping
from typing import Any

from twinspec.checks import check_array, check_number
from twinspec.distill import NO_LABEL


def check_tokens(tokens: Any, mask: Any) -> None:
    if tokens is None:
        raise TypeError("tokens is None; pass an integer array [B, T]")
    check_array("tokens", tokens, "integer", ("B", "T"), empty=True)
    check_array("mask", mask, "any", tuple(tokens.shape), ", as tokens has")


def check_token_loss(
    logits: Any, tokens: Any, z_weight: float, aux_losses: Any, aux_weight: float, normalizer: Any
) -> None:
    reason = ", with one row for each token and not shifted"
    check_array("logits", logits, "floating", (*tokens.shape, "V"), reason)
    check_number("z_weight", z_weight)
    check_number("aux_weight", aux_weight)
    for index, loss in enumerate(aux_losses):
        check_array(f"aux_losses[{index}]", loss, "floating", (), ", a scalar")
    check_array("normalizer", normalizer, "any", (), ", a scalar")


def bad_token(row: int, position: int, token: int, vocabulary: int) -> ValueError:
    return ValueError(
        f"tokens[{row}, {position}] is {token}; a token to predict must be from 0 to "
        f"{vocabulary - 1}, or {NO_LABEL}"
    )


def bad_normalizer(value: float) -> ValueError:
    return ValueError(
        f"normalizer is {value}; with tokens to predict it must be finite and above 0"
    )


def non_finite_step(step: int, what: str) -> ValueError:
    return ValueError(f"at step {step}, {what} is not finite; the weights are left as they were")


def non_finite_loss(step: int, metrics: Mapping[str, float]) -> ValueError:
    names = [name for name, value in metrics.items() if name != "loss" and not math.isfinite(value)]
    return non_finite_step(step, f"the loss ({', '.join(sorted(names))})")


def check_model(model: object, methods: tuple[str, ...]) -> None:
    if missing := [name for name in methods if not hasattr(model, name)]:
        raise TypeError(
            f"model is a {type(model).__name__}, which lacks {', '.join(missing)}. Learner trains a "
            "VisionLanguageModel: make one of your own encoder, projection and language model, or "
            "subclass it. For any other model, call the balancer and the optimizer in your own loop"
        )
