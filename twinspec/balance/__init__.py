"""Loss balancing's terms, settings, saved state and report."""

from twinspec.balance._report import BalanceReport, Projection
from twinspec.balance._settings import (
    COMBINERS,
    EMA_DECAY,
    HASH_MULTIPLIERS,
    HASH_OFFSET,
    NOISE_ROUNDINGS,
    WEIGHTINGS,
    Annealing,
    Fixed,
    GradientStatistics,
    Recipe,
    ReLoBRaLo,
    ReLoBRaLoStyle,
    Weighting,
    check_coefficients,
    checked_step,
)
from twinspec.balance._state import BalancerState, initial_state, state_from_dict, state_to_dict
from twinspec.balance._terms import LossTerm, Ramp, check_losses, refuse_non_finite, unsound_step

__all__ = [
    "COMBINERS",
    "EMA_DECAY",
    "HASH_MULTIPLIERS",
    "HASH_OFFSET",
    "NOISE_ROUNDINGS",
    "WEIGHTINGS",
    "Annealing",
    "BalanceReport",
    "BalancerState",
    "Fixed",
    "GradientStatistics",
    "LossTerm",
    "Projection",
    "Ramp",
    "ReLoBRaLo",
    "ReLoBRaLoStyle",
    "Recipe",
    "Weighting",
    "check_coefficients",
    "check_losses",
    "checked_step",
    "initial_state",
    "refuse_non_finite",
    "state_from_dict",
    "state_to_dict",
    "unsound_step",
]
