"""The weightings' settings, the combiners' names, and the constants that both sides use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from twinspec.balance._records import WeightingInputs
from twinspec.checks import check_integer, check_number, unwrap_numbers

EMA_DECAY = 0.95
COMBINERS = ("sum", "protect_main", "pcgrad", "upgrad", "config", "mgda")

# For the weightings that learn their factors.
ADAM_BETAS = (0.9, 0.999)
LEAST_GRADNORM_FACTOR = 1e-3

# Eigenvalues of the cosine matrix under this many roundings for each term count as noise.
NOISE_ROUNDINGS = 4

# The constants of the random draws: an offset that keeps 0 from mapping to 0, then the two
# multipliers of MurmurHash3's finaliser (Appleby).
HASH_OFFSET, HASH_MULTIPLIERS = 0x9E3779B9, (0x85EBCA6B, 0xC2B2AE35)


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """How each term's weight follows from its base weight `b`, loss `L` and gradient `g`."""

    name: ClassVar[str]
    reads_losses: ClassVar[bool] = False  # those of the step itself, to get its weights
    reads_magnitudes: ClassVar[bool] = False  # of the weight matrices, in place of the norms
    needs_main: ClassVar[bool] = False
    extra_numbers: ClassVar[int] = 0  # that it keeps for each term, beside `carried`

    def reads_gradients(self, step: Any) -> Any:
        """A bool, or a traced one if the step is traced."""
        return False


@dataclass(frozen=True, kw_only=True)
class Fixed(Weighting):
    """Each term keeps its base weight `b`."""

    name = "fixed"


@dataclass(frozen=True, kw_only=True)
class GradientStatistics(Weighting):
    """`b * clip(norm(g_main) / norm(g), low, high)`, and `b` for the main term."""

    name = "gradient_statistics"
    needs_main = True
    low: float = 0.05
    high: float = 20.0

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("high", self.high, zero=False)
        check_number("low", self.low, self.high)

    def reads_gradients(self, step: Any) -> Any:
        return True


@dataclass(frozen=True, kw_only=True)
class _Relative(Weighting):
    reads_losses = True
    temperature: float
    lookback: float
    retention: float

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("temperature", self.temperature, zero=False)
        check_number("lookback", self.lookback, 1)
        check_number("retention", self.retention, 1)


@dataclass(frozen=True, kw_only=True)
class ReLoBRaLoStyle(_Relative):
    """`w = retention * w + (1 - retention) * b * bal(ref)`, starting from `b`.

    `bal(ref) = m * softmax(L / (temperature * |ref|))` over the `m` active terms. `ref` is the first
    losses with probability `lookback`, and else the previous step's.
    """

    name = "relobralo_style"
    temperature: float = 0.25
    lookback: float = 0.95
    retention: float = 0.9


@dataclass(frozen=True, kw_only=True)
class ReLoBRaLo(_Relative):
    """Bischof and Kraus (2021): `b * s`, with `s = a (r s + (1 - r) bal(first)) + (1 - a) bal(previous)`.

    `s` starts at 1, `a` is `retention`, and `r` is 1 with probability `lookback`, and else 0. With
    `fast_start`, `a` is 0 at the second step, as in the authors' code.
    """

    name = "relobralo"
    temperature: float = 0.1
    lookback: float = 0.9999
    retention: float = 0.999
    fast_start: bool = False


@dataclass(frozen=True, kw_only=True)
class _Periodic(Weighting):
    every: int
    retention: float = 0.9

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_integer("every", self.every, 1)
        check_number("retention", self.retention, 1)

    def reads_gradients(self, step: Any) -> Any:
        return step % self.every == 0


@dataclass(frozen=True, kw_only=True)
class Annealing(_Periodic):
    """Wang, Teng and Perdikaris (2021): `b * s`, and `b` for the main term.

    `s` starts at 1. At each `every`-th step, `s = retention * s + (1 - retention) * max|g_main| /
    mean|s g|`, over the weight matrices.
    """

    name = "annealing"
    needs_main = True
    reads_magnitudes = True
    every: int = 10


@dataclass(frozen=True, kw_only=True)
class GradientNorms(_Periodic):
    """Wang, Sankaran, Wang and Perdikaris (2023): `b * s`, so that the gradients have equal norms.

    `s` starts at 1. At each `every`-th step, `s = retention * s + (1 - retention) * sum(norms) / norm(g)`.
    """

    name = "gradient_norms"
    every: int = 1000


@dataclass(frozen=True, kw_only=True)
class GradNorm(Weighting):
    """Chen et al. (2018): `b * s`, where a term that learns slowly is given a longer gradient.

    `s` starts at 1. After each step it takes one of Adam's on `sum|G - mean(G) r**alpha|`, with the
    second part held constant, and is scaled to a mean of 1. `G = s * norm(g)`, and `r` is
    `|L / first|` over its mean.
    """

    name = "gradnorm"
    extra_numbers = 3
    alpha: float = 1.5
    lr: float = 0.025

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("alpha", self.alpha)
        check_number("lr", self.lr)

    def reads_gradients(self, step: Any) -> Any:
        return True


@dataclass(frozen=True, kw_only=True)
class Uncertainty(Weighting):
    """Kendall, Gal and Cipolla (2018): `b / (2 variance)`, for losses that are positive.

    The variance starts at 1. After each step, its logarithm takes one of Adam's on
    `L / (2 variance) + log(variance) / 2`.
    """

    name = "uncertainty"
    extra_numbers = 3
    lr: float = 0.01

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("lr", self.lr, 1)


@dataclass(frozen=True, kw_only=True)
class DynamicWeightAverage(Weighting):
    """Liu, Johns and Davison (2019): `b * m * softmax(r / temperature)` over the `m` active terms.

    `r` is the mean loss of the last whole period over that of the one before, and 1 until there have
    been two. A period is `every` updates; in the paper it is an epoch.
    """

    name = "dwa"
    extra_numbers = 3
    temperature: float = 2.0
    every: int = 100

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("temperature", self.temperature, zero=False)
        check_integer("every", self.every, 1)


@dataclass(frozen=True)
class CustomWeighting(Weighting):
    """`b * s`, where `s = function(inputs)` has a finite factor of 0 or more for each term.

    Attributes:
        function: Takes `WeightingInputs`. The result for an inactive term is ignored.
        needs_grad_norms: Whether the inputs are to hold them, which costs a backward pass for each term.
    """

    name = "custom"
    reads_losses = True
    function: Callable[[WeightingInputs], Any]
    needs_grad_norms: bool = field(default=False, kw_only=True)

    def reads_gradients(self, step: Any) -> Any:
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
