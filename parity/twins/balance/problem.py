"""A small network with four conflicting targets, and terms that switch on and off or lack labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from twinspec.balance import (
    Annealing,
    CustomWeighting,
    DynamicWeightAverage,
    Fixed,
    GradientNorms,
    GradientStatistics,
    GradNorm,
    LossTerm,
    OptionalLoss,
    Ramp,
    ReLoBRaLo,
    ReLoBRaLoStyle,
    Uncertainty,
)

STEPS, LEARNING_RATE, SEED = 200, 0.01, 2**40 + 7
TERMS = (
    LossTerm("early", weight=2.0, scale=5.0, schedule=Ramp(end=150)),
    LossTerm("data", main=True),
    LossTerm("late", weight=0.5, scale=0.5, schedule=Ramp(start=20, full=60)),
    LossTerm("steady", weight=0.3, schedule=lambda step: 1 - step / 400),
)
# With the default `lookback`, 200 steps would rarely see both outcomes of the draw.
SETTINGS = {
    settings.name: settings
    for settings in (
        Fixed(),
        GradientStatistics(),
        ReLoBRaLoStyle(lookback=0.6),
        ReLoBRaLo(lookback=0.8, retention=0.9, temperature=0.5),
        Annealing(),
        GradientNorms(every=7),
        GradNorm(),
        Uncertainty(),
        DynamicWeightAverage(every=15),
    )
} | {
    "relobralo, fast start": ReLoBRaLo(fast_start=True),
    "custom": CustomWeighting(
        lambda x: (x.factors + (x.losses / x.first + x.previous) / (1 + x.grad_norms)) / 2,
        needs_grad_norms=True,
    ),
}


def updates(step: Any) -> Any:
    """Some steps keep the last weights: the first, and those around the start and the end of a term."""
    return (step > 0) & (abs(step - 21) > 2) & (abs(step - 150) > 2)


def make_case(seed: int = 0) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The weights, and each step's inputs and targets. Targets of 0 stand for missing labels."""
    rng = np.random.default_rng(seed)
    shapes = {"bias": (4,), "inner": (3, 4), "outer": (4, 2)}
    weights = {name: 0.5 * rng.standard_normal(shape) for name, shape in shapes.items()}
    inputs = rng.standard_normal((STEPS, 8, 3))
    targets = rng.standard_normal((STEPS, len(TERMS), 8, 2))
    # Until step 100 all have labels, but for "steady" in the first few. Then any may lack them.
    targets[:3, 3] = targets[100:][rng.random((STEPS - 100, len(TERMS))) < [0.3, 0.2, 0.9, 0.5]] = 0
    return weights, inputs, targets


def trunk(weights: dict[str, Any], inputs: Any, _: Any, tanh: Callable[[Any], Any]) -> Any:
    return tanh(inputs @ weights["inner"] + weights["bias"])


def heads(
    weights: dict[str, Any], hidden: Any, inputs: Any, targets: Any, _: Any = None
) -> dict[str, Any]:
    """They use the trunk's bias too, so that one parameter is reached both ways."""
    outputs = hidden @ weights["outer"] + weights["bias"][:2]
    return {
        term.name: OptionalLoss(
            ((outputs - targets[index]) ** 2).mean(), (targets[index] != 0).any()
        )
        for index, term in enumerate(TERMS)
    }


def losses(
    weights: dict[str, Any], inputs: Any, targets: Any, tanh: Callable[[Any], Any]
) -> dict[str, Any]:
    return heads(weights, trunk(weights, inputs, targets, tanh), inputs, targets)
