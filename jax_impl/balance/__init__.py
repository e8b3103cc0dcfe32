"""Weighting several losses, and combining their gradients."""

from jax_impl.balance._balancer import Balancer
from jax_impl.balance._combiners import config, mgda, pcgrad, protect_main, upgrad
from twinspec.balance import (
    COMBINERS,
    WEIGHTINGS,
    Annealing,
    BalanceReport,
    BalancerState,
    Fixed,
    GradientStatistics,
    LossTerm,
    Projection,
    Ramp,
    ReLoBRaLo,
    ReLoBRaLoStyle,
)

__all__ = [
    "COMBINERS",
    "WEIGHTINGS",
    "Annealing",
    "BalanceReport",
    "Balancer",
    "BalancerState",
    "Fixed",
    "GradientStatistics",
    "LossTerm",
    "Projection",
    "Ramp",
    "ReLoBRaLo",
    "ReLoBRaLoStyle",
    "config",
    "mgda",
    "pcgrad",
    "protect_main",
    "upgrad",
]
