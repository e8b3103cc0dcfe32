"""The weightings and combiners by name, and the constants that both sides use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Pickles of earlier releases look up every weighting in this module.
from twinspec.balance._gradient_weightings import (
    Annealing,
    GradientNorms,
    GradientStatistics,
    GradNorm,
)
from twinspec.balance._loss_weightings import (
    DynamicWeightAverage,
    ReLoBRaLo,
    ReLoBRaLoStyle,
    Uncertainty,
)
from twinspec.balance._records import WeightingInputs
from twinspec.balance._weighting import Weighting

EMA_DECAY = 0.95

# For the weightings that learn their factors.
ADAM_BETAS = (0.9, 0.999)
MIN_GRADNORM_FACTOR = 1e-3

# An eigenvalue of the cosine matrix is rounding error if it is under this many machine epsilons per term.
NOISE_ROUNDINGS = 4

# The constants of the random draws: an offset that keeps 0 from mapping to 0, then the two
# multipliers of MurmurHash3's finaliser (Appleby).
HASH_OFFSET, HASH_MULTIPLIERS = 0x9E3779B9, (0x85EBCA6B, 0xC2B2AE35)


@dataclass(frozen=True, kw_only=True)
class Fixed(Weighting):
    """Gives each term its base weight: the ordinary weighted sum of losses.

    For each `LossTerm`:

        weight = term.weight * term.schedule(step)

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, Fixed, LossTerm, Ramp
        >>> terms = [LossTerm("fit"), LossTerm("penalty", weight=3.0, schedule=Ramp(full=100))]
        >>> x = torch.ones((), requires_grad=True)
        >>> Balancer(terms, Fixed()).backward({"fit": x, "penalty": x}, [x], step=50).weights
        {'fit': 1.0, 'penalty': 1.5}
    """

    name = "fixed"


@dataclass(frozen=True)
class CustomWeighting(Weighting):
    """Your own weighting: a function that returns a factor for each term.

    For a term with base weight `b`:

        weight = b * function(inputs)[term]

    A balancer also takes the bare function, if that needs no gradient norms.

    Attributes:
        function: Takes `WeightingInputs`, and returns one finite factor of 0 or more for each term, in
            the terms' order. The factor of an inactive term is ignored. In JAX it may be traced.
        needs_grad_norms: Whether to compute `inputs.grad_norms`, which takes one backward pass for each
            term at every step.

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, CustomWeighting, LossTerm
        >>> unit_norm = CustomWeighting(lambda inputs: 1 / inputs.grad_norms, needs_grad_norms=True)
        >>> balancer = Balancer([LossTerm("steep"), LossTerm("flat")], unit_norm)
        >>> x = torch.ones((), requires_grad=True)
        >>> balancer.backward({"steep": 4 * x, "flat": x / 2}, [x], step=0).weights
        {'steep': 0.25, 'flat': 2.0}
    """

    name = "custom"
    reads_losses = True
    function: Callable[[WeightingInputs], Any]
    needs_grad_norms: bool = field(default=False, kw_only=True)

    def _reads_gradients(self, step: Any) -> Any:
        return self.needs_grad_norms


WEIGHTINGS: dict[str, type[Weighting]] = {
    kind.name: kind
    for kind in (
        Fixed,
        GradientStatistics,
        ReLoBRaLoStyle,
        ReLoBRaLo,
        Annealing,
        GradientNorms,
        GradNorm,
        Uncertainty,
        DynamicWeightAverage,
    )
}
"""The settings class of each built-in weighting, by the name that `Balancer` takes."""

COMBINERS = ("sum", "protect_main", "pcgrad", "upgrad", "config", "mgda")
"""The names of the built-in combiners. Each but `sum` is also a function of the same name."""
