"""The transformer and its training loop in torch."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from experiments.slab_dynamics._weights import HEADS, Weights
from torch_impl.optim import SlabAdamW, StepStats


def train(
    start: Weights, slabs: int, batches: Iterable[Any], **settings: Any
) -> Iterator[tuple[float, StepStats]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = {
        name: torch.tensor(array, device=device, requires_grad=True)
        for name, array in start.items()
    }
    optimizer = SlabAdamW(weights, **settings)
    for batch in batches:
        optimizer.zero_grad()
        loss = _loss(weights, slabs, torch.as_tensor(batch, device=device))
        loss.backward()
        yield loss.item(), optimizer.step_with_stats()


def _loss(
    weights: dict[str, Tensor], slabs: int, tokens: Int[Tensor, "B T+1"]
) -> Float[Tensor, ""]:
    def norm(x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.scale"], 1e-6)

    x = functional.embedding(tokens[:, :-1], weights["embed.tokens"]) + weights["embed.positions"]
    for slab in (f"slabs.{index}" for index in range(slabs)):
        packed = norm(x, f"{slab}.norm1") @ weights[f"{slab}.attn.qkv.kernel"]
        query, key, value = packed.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ weights[f"{slab}.attn.out.kernel"]
        hidden = functional.silu(norm(x, f"{slab}.norm2") @ weights[f"{slab}.mlp.up.kernel"])
        x = x + hidden @ weights[f"{slab}.mlp.down.kernel"]
    logits = norm(x, "norm") @ weights["head.kernel"]
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
