"""A small training run that uses every feature of slab AdamW.

The embedding is tied to the head. The gate is skipped at every third step, and so has no gradient.
"""

from typing import Any

import numpy as np

STEPS = 200
LEARNING_RATE = 1e-2
SETTINGS: dict[str, Any] = {
    "weight_decay": 0.1,
    "betas": (0.9, 0.99),
    "eps": 1e-8,
    "lr_scales": {"attn": 0.5, "slab1": 2.0, "layers.0.mlp.gate": 3.0},
    "warmup": {"norm": 20},
    "freeze": {"layers.1.attn": 50},
}


def uses_gate(step: Any) -> Any:
    return step % 3 != 0


def make_case(seed: int = 0) -> tuple[dict[str, Any], Any, Any]:
    """The weights by name, and each step's tokens and labels."""
    rng = np.random.default_rng(seed)
    shapes: dict[str, tuple[int, ...]] = {
        "embed.weight": (7, 4),
        "layers.0.mlp.gate.weight": (4, 4),
    }
    for layer in range(2):
        shapes |= {
            f"layers.{layer}.norm.weight": (4,),
            f"layers.{layer}.attn.weight": (4, 4),
            f"layers.{layer}.mlp.up.weight": (4, 4),
            f"layers.{layer}.mlp.up.bias": (4,),
        }
    tokens, labels = rng.integers(7, size=(2, STEPS, 5))
    return {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}, tokens, labels


def logits(weights: dict[str, Any], tokens: Any, gate: Any, tanh: Any) -> Any:
    """The model, in either framework. `gate` takes the activations through the gate, or past it."""
    x = weights["embed.weight"][tokens]
    for layer in ("layers.0", "layers.1"):
        mixed = tanh((x * weights[f"{layer}.norm.weight"][None]) @ weights[f"{layer}.attn.weight"])
        x = x + mixed @ weights[f"{layer}.mlp.up.weight"] + weights[f"{layer}.mlp.up.bias"][None]
    return gate(x) @ weights["embed.weight"].T
