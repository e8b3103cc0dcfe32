"""The bucket loss's constants and scalar settings."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

Divergence = Literal["kl", "tvd", "ace", "reverse_kl", "jsd"]
"""The name of a divergence between the teacher's and the student's buckets."""
DIVERGENCES: tuple[Divergence, ...] = get_args(Divergence)
"""Every value that `bucket_loss` accepts as `divergence`."""

Backend = Literal["auto", "torch", "triton"]
"""The implementation of the work between the matrix products, in torch."""
Reduction = Literal["mean", "sum", "none"]
"""How the weighted scores are combined into the loss."""

DRAFT_POSITION_WEIGHTS = (1.0, 0.8, 0.65, 0.5, 0.4)
"""Decreasing `weights` for five drafted tokens, since a token counts only if those before it do."""
FALLBACK_WEIGHT = 0.1
"""The default coefficient of the cross-entropy at a position without a teacher."""
EMPTY_SLOT = -1
"""The id in a slot of `TeacherTopK` that holds no token."""
NO_LABEL = -100
"""The label of a position that has none."""
MASS_TOLERANCE = 0.05
"""How far from 1 a teacher's probabilities may sum."""
REVERSE_KL_FLOOR = 1e-12
"""The lower bound on the teacher's probabilities in the reverse KL, which keeps it finite."""

SECOND_DERIVATIVE_ERROR = (
    "bucket_loss has no second derivative: its gradient is computed during the forward pass. "
    "For Hessian products or gradient penalties, compute the loss from dense logits."
)


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The arguments of `bucket_loss` that are fixed when it is compiled."""

    divergence: Divergence
    fallback_weight: float
    ce_weight: float
    z_weight: float
    logit_scale: float
    softcap: float | None
    chunk_size: int | None
    backend: Backend = "auto"
    temperature: float = 1.0
    label_smoothing: float = 0.0
    reduction: Reduction = "mean"

    def __post_init__(self) -> None:
        if self.divergence not in DIVERGENCES:
            raise ValueError(f"divergence is {self.divergence!r}; choose from {DIVERGENCES}")
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend is {self.backend!r}; choose from {get_args(Backend)}")
        if self.reduction not in get_args(Reduction):
            raise ValueError(f"reduction is {self.reduction!r}; choose from {get_args(Reduction)}")
        _check_number("temperature", self.temperature, allow_zero=False)
        _check_number("label_smoothing", self.label_smoothing, allow_zero=True)
        if self.label_smoothing > 1:
            raise ValueError(f"label_smoothing is {self.label_smoothing}; it must be at most 1")
        _check_number("fallback_weight", self.fallback_weight, allow_zero=True)
        _check_number("ce_weight", self.ce_weight, allow_zero=True)
        _check_number("z_weight", self.z_weight, allow_zero=True)
        _check_number("logit_scale", self.logit_scale, allow_zero=False)
        if self.softcap is not None:
            _check_number("softcap", self.softcap, allow_zero=False)
        if self.chunk_size is not None:
            if not isinstance(self.chunk_size, Integral):
                raise TypeError(f"chunk_size is {self.chunk_size!r}; pass an integer or None")
            _check_number("chunk_size", self.chunk_size, allow_zero=False)

    def chunk_limit(self, *, row_bytes: int, budget_bytes: int) -> int:
        """Returns the most positions in a chunk: `chunk_size`, or as many rows of logits as fit."""
        if self.chunk_size is not None:
            return int(self.chunk_size)
        # The soft cap's derivative needs a buffer of its own, and so does a second softmax.
        buffers = 1 + (self.softcap is not None) + (self.temperature != 1)
        return max(1, budget_bytes // (row_bytes * buffers))


def divergence_for(teacher: object, divergence: Divergence) -> Divergence:
    """Replaces "ace" if there is no teacher, since it would then score no position."""
    return "kl" if teacher is None and divergence == "ace" else divergence


def even_chunk_size(positions: int, limit: int) -> int:
    """Returns the size that splits `positions` into the fewest chunks within `limit`, nearly evenly."""
    chunks = max(1, math.ceil(positions / limit))
    return max(1, math.ceil(positions / chunks))


def _check_number(name: str, value: float, *, allow_zero: bool) -> None:
    if not isinstance(value, Real):
        raise TypeError(
            f"{name} is a {type(value).__name__}; pass a Python number (under jit, a static one)"
        )
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        bound = "0 or more" if allow_zero else "above 0"
        raise ValueError(f"{name} is {value}; it must be finite and {bound}")
