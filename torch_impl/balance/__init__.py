"""Weighting several losses, and combining their gradients."""

from torch_impl.balance._balancer import Balancer
from torch_impl.balance._combiners._config import config
from torch_impl.balance._combiners._mgda import mgda
from torch_impl.balance._combiners._pcgrad import pcgrad
from torch_impl.balance._combiners._protect_main import protect_main
from torch_impl.balance._combiners._upgrad import upgrad
from twinspec.balance import (
    COMBINERS,
    WEIGHTINGS,
    Annealing,
    BalanceReport,
    CustomWeighting,
    DynamicWeightAverage,
    Fixed,
    GradientNorms,
    GradientStatistics,
    GradNorm,
    LossTerm,
    OptionalLoss,
    Projection,
    Ramp,
    ReLoBRaLo,
    ReLoBRaLoStyle,
    Uncertainty,
    WeightingInputs,
)

__all__ = [
    "COMBINERS",
    "WEIGHTINGS",
    "Annealing",
    "BalanceReport",
    "Balancer",
    "CustomWeighting",
    "DynamicWeightAverage",
    "Fixed",
    "GradNorm",
    "GradientNorms",
    "GradientStatistics",
    "LossTerm",
    "OptionalLoss",
    "Projection",
    "Ramp",
    "ReLoBRaLo",
    "ReLoBRaLoStyle",
    "Uncertainty",
    "WeightingInputs",
    "config",
    "mgda",
    "pcgrad",
    "protect_main",
    "upgrad",
]
