"""Weighting several losses, and combining their gradients."""

from torch_impl.balance._balancer import Balancer
from torch_impl.balance._combiners import config, mgda, pcgrad, protect_main, upgrad
from twinspec.balance import (
    COMBINERS,
    WEIGHTINGS,
    Annealing,
    BalanceReport,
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
