"""Reduces a teacher's logits to its top `k`, a chunk of positions at a time."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import TeacherTopK, teacher_top_k

_CPU_BUDGET, _ACCELERATOR_BUDGET = 64 << 20, 512 << 20  # bytes of float32 logits per chunk


@torch.no_grad()
def chunked_top_k(
    states: Float[Tensor, "N D"],
    to_logits: Callable[[Float[Tensor, "C D"]], Float[Tensor, "C V"]],
    vocabulary: int,
    k: int,
    temperature: float = 1.0,
) -> TeacherTopK[Tensor]:
    budget = _CPU_BUDGET if states.device.type == "cpu" else _ACCELERATOR_BUDGET
    chunks = states.split(max(1, budget // (4 * vocabulary)))
    parts = [teacher_top_k(to_logits(chunk), k, temperature)[:3] for chunk in chunks]
    return TeacherTopK(*(torch.cat(part) for part in zip(*parts, strict=True)))
