"""The weightings' settings, the combiners' names, and the constants that both sides use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from twinspec.balance._terms import LAST_STEP, LossTerm, checked_terms
from twinspec.checks import check_integer, check_number, unwrap_numbers
from twinspec.optim import suggestion

EMA_DECAY = 0.95
COMBINERS = ("sum", "protect_main", "pcgrad", "upgrad", "config", "mgda")

# Eigenvalues of the cosine matrix under this many roundings for each term count as noise.
NOISE_ROUNDINGS = 4

# The constants of the random draws: an offset that keeps 0 from mapping to 0, then the two
# multipliers of MurmurHash3's finaliser (Appleby).
HASH_OFFSET, HASH_MULTIPLIERS = 0x9E3779B9, (0x85EBCA6B, 0xC2B2AE35)


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """How each term's weight follows from its base weight `b`, loss `L` and gradient `g`."""

    name: ClassVar[str]
    reads_losses: ClassVar[bool] = False
    reads_magnitudes: ClassVar[bool] = False  # of the weight matrices, in place of the norms

    def reads_gradients(self, step: Any) -> Any:
        """A bool, or a traced one if the step is traced."""
        return False


@dataclass(frozen=True, kw_only=True)
class Fixed(Weighting):
    """`b`."""

    name = "fixed"


@dataclass(frozen=True, kw_only=True)
class GradientStatistics(Weighting):
    """`b * clip(norm(g_main) / norm(g), low, high)`, and `b` for the main term."""

    name = "gradient_statistics"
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

    `s` starts at 1, `a` is `retention`, and `r` is 1 with probability `lookback`, and else 0.
    """

    name = "relobralo"
    temperature: float = 0.1
    lookback: float = 0.9999
    retention: float = 0.999


@dataclass(frozen=True, kw_only=True)
class Annealing(Weighting):
    """Wang, Teng and Perdikaris (2021): `b * s`, and `b` for the main term.

    `s` starts at 1. At each `every`-th step, `s = retention * s + (1 - retention) * max|g_main| /
    mean|s g|`, over the weight matrices.
    """

    name = "annealing"
    reads_magnitudes = True
    every: int = 10
    retention: float = 0.9

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_integer("every", self.every, 1)
        check_number("retention", self.retention, 1)

    def reads_gradients(self, step: Any) -> Any:
        return step % self.every == 0


WEIGHTINGS: dict[str, type[Weighting]] = {
    kind.name: kind for kind in (Fixed, GradientStatistics, ReLoBRaLoStyle, ReLoBRaLo, Annealing)
}


def _checked_weighting(weighting: str | Weighting) -> Weighting:
    if isinstance(weighting, str):
        _check_name("weighting", weighting, tuple(WEIGHTINGS))
        return WEIGHTINGS[weighting]()
    if not isinstance(weighting, tuple(WEIGHTINGS.values())):
        raise TypeError(f"weighting is {weighting!r}; pass a name, or settings such as Annealing()")
    return weighting


class Recipe:
    """A balancer's checked settings.

    Args:
        terms: The losses.
        weighting: A name from `WEIGHTINGS` for its defaults, or settings such as `Annealing(every=5)`.
        combiner: A name from `COMBINERS`, or a function from the Gram matrix of the `m` active terms'
            weighted gradients to `m` coefficients.
        seed: With the step, it decides every random draw.
        diagnostics_every: Report gradient norms and cosines at every n-th step, also where the method
            does not need them.
    """

    def __init__(
        self,
        terms: Iterable[LossTerm],
        weighting: str | Weighting = "fixed",
        combiner: str | Callable[[Any], Any] = "sum",
        seed: int = 0,
        *,
        diagnostics_every: int | None = None,
    ) -> None:
        self.terms, self.main = checked_terms(terms)
        self.weighting = _checked_weighting(weighting)
        if getattr(combiner, "__module__", "").endswith("_impl.balance._combiners"):
            combiner = combiner.__name__  # type: ignore[union-attr]  # ours need more than the matrix
        if not callable(combiner):
            _check_name("combiner", combiner, COMBINERS)
        check_integer("seed", seed, 0, 2**64 - 1)
        if diagnostics_every is not None:
            check_integer("diagnostics_every", diagnostics_every, 1)
        self.combiner = combiner
        self.seed = int(seed)
        self.diagnostics_every = diagnostics_every

    def reads_gradients(self, step: Any) -> Any:
        """Whether the step's result depends on the terms' separate gradients."""
        return self.combiner != "sum" or self.weighting.reads_gradients(step)

    def diagnostics_due(self, step: Any) -> Any:
        return self.diagnostics_every is not None and step % self.diagnostics_every == 0


def checked_step(step: Any) -> int:
    """Takes an integer of any framework."""
    number = step.item() if getattr(step, "shape", None) == () else step
    check_integer("step", number, 0, LAST_STEP)
    return int(number)


def check_coefficients(shape: tuple[int, ...], count: int) -> None:
    if shape != (count,):
        raise ValueError(
            f"the combiner returned shape {list(shape)}; it must return {count} coefficients, "
            "one for each row of the Gram matrix"
        )


def _check_name(kind: str, name: object, known: tuple[str, ...]) -> None:
    if name not in known:
        raise ValueError(
            f"{kind} is {name!r}; it must be one of {list(known)}{suggestion(name, known)}"
        )
