"""Loss balancing's terms, settings, saved state and report."""

from twinspec.balance._balancer import (
    BalancerBase,
    check_coefficients,
    check_factors,
    check_shared_or_features,
    checked_step,
)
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
from twinspec.balance._records import CombinerContext, Observation, WeightingInputs
from twinspec.balance._report import BalanceReport, Projection
from twinspec.balance._settings import (
    ADAM_BETAS,
    COMBINERS,
    EMA_DECAY,
    HASH_MULTIPLIERS,
    HASH_OFFSET,
    MIN_GRADNORM_FACTOR,
    NOISE_ROUNDINGS,
    WEIGHTINGS,
    CustomWeighting,
    Fixed,
)
from twinspec.balance._state import (
    BalancerState,
    initial_state,
    missing_weights_error,
    state_from_dict,
    state_to_dict,
)
from twinspec.balance._terms import (
    LossTerm,
    OptionalLoss,
    Ramp,
    check_activations,
    check_losses,
    non_finite_step_error,
    raise_if_non_finite,
)
from twinspec.balance._weighting import Weighting

__all__ = [
    "ADAM_BETAS",
    "COMBINERS",
    "EMA_DECAY",
    "HASH_MULTIPLIERS",
    "HASH_OFFSET",
    "MIN_GRADNORM_FACTOR",
    "NOISE_ROUNDINGS",
    "WEIGHTINGS",
    "Annealing",
    "BalanceReport",
    "BalancerBase",
    "BalancerState",
    "CombinerContext",
    "CustomWeighting",
    "DynamicWeightAverage",
    "Fixed",
    "GradNorm",
    "GradientNorms",
    "GradientStatistics",
    "LossTerm",
    "Observation",
    "OptionalLoss",
    "Projection",
    "Ramp",
    "ReLoBRaLo",
    "ReLoBRaLoStyle",
    "Uncertainty",
    "Weighting",
    "WeightingInputs",
    "check_activations",
    "check_coefficients",
    "check_factors",
    "check_losses",
    "check_shared_or_features",
    "checked_step",
    "initial_state",
    "missing_weights_error",
    "non_finite_step_error",
    "raise_if_non_finite",
    "state_from_dict",
    "state_to_dict",
]
