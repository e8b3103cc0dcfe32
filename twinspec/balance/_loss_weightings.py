"""The settings and formulas of the weightings that use the losses' values alone."""

from dataclasses import dataclass

from twinspec.balance._weighting import Weighting
from twinspec.checks import check_integer, check_number, unwrap_numbers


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
class ReLoBRaLo(_Relative):
    """Relative loss balancing with random lookback: a loss that falls slowly gets more weight.

    For a term with base weight `b` and normalised loss `L`, among `m` active terms:

        bal(ref) = m * softmax(L / (temperature * |ref|))
        history  = s with probability lookback, and otherwise bal(first)
        s        = retention * history + (1 - retention) * bal(previous)
        weight   = b * s

    `s` is 1 at the first update, and does not change while its term is inactive. `first` and
    `previous` are the term's first and latest earlier losses that were finite and not 0. Until there
    is one, `L / |ref|` is 1. All terms share one random draw at each step.

    Attributes:
        temperature: The softmax's temperature. A lower one gives less even weights.
        lookback: The probability of keeping `s`, in place of looking back to the first losses.
        retention: The decay of the moving average, from 0 to 1.
        fast_start: Use a `retention` of 0 at the second update, as the authors' code does.

    Examples:
        One loss stays and the other halves, so the weights are `2 * softmax([2, 1])`.

        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm, ReLoBRaLo
        >>> weighting = ReLoBRaLo(temperature=0.5, fast_start=True)
        >>> balancer = Balancer([LossTerm("slow"), LossTerm("fast")], weighting)
        >>> x = torch.ones((), requires_grad=True)
        >>> for step in range(2):
        ...     report = balancer.backward({"slow": x, "fast": x / 2**step}, [x], step=step)
        >>> [round(weight, 3) for weight in report.weights.values()]
        [1.462, 0.538]

    References:
        Bischof and Kraus, [Multi-Objective Loss Balancing for Physics-Informed Deep
        Learning](https://arxiv.org/abs/2110.09813), 2021
    """

    name = "relobralo"
    temperature: float = 0.1
    lookback: float = 0.9999
    retention: float = 0.999
    fast_start: bool = False


@dataclass(frozen=True, kw_only=True)
class ReLoBRaLoStyle(_Relative):
    """A moving average of `ReLoBRaLo`'s softmax. It is this project's own variant, with no paper.

    For a term with base weight `b` and normalised loss `L`, among `m` active terms:

        ref    = first with probability lookback, and otherwise previous
        target = b * m * softmax(L / (temperature * |ref|))
        weight = retention * weight + (1 - retention) * target

    The weight is `b` at the first update and 0 while the term is inactive, so a term that starts late
    fades in. `first` and `previous` are the term's first and latest earlier losses that were finite
    and not 0. Until there is one, `L / |ref|` is 1. All terms share one random draw at each step.

    Attributes:
        temperature: The softmax's temperature. A lower one gives less even weights.
        lookback: The probability of comparing with the first losses.
        retention: The decay of the moving average, from 0 to 1.

    Examples:
        One loss stays and the other halves, so the weights move halfway to `2 * softmax([2, 1])`.

        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm, ReLoBRaLoStyle
        >>> weighting = ReLoBRaLoStyle(temperature=0.5, retention=0.5)
        >>> balancer = Balancer([LossTerm("slow"), LossTerm("fast")], weighting)
        >>> x = torch.ones((), requires_grad=True)
        >>> for step in range(2):
        ...     report = balancer.backward({"slow": x, "fast": x / 2**step}, [x], step=step)
        >>> [round(weight, 3) for weight in report.weights.values()]
        [1.231, 0.769]
    """

    name = "relobralo_style"
    temperature: float = 0.25
    lookback: float = 0.95
    retention: float = 0.9


@dataclass(frozen=True, kw_only=True)
class Uncertainty(Weighting):
    """Uncertainty weighting: each loss is divided by a learned variance, which approaches that loss.

    For a term with base weight `b` and normalised loss `L`, with a variance `v` that starts at 1:

        weight = b / (2 * v)
        then log(v) takes one Adam step on L / (2 * v) + log(v) / 2

    The variances are in the balancer's state, not in your optimizer. Their Adam has betas of 0.9 and
    0.999 and no epsilon. The losses must be positive, or their weights grow without bound.

    Attributes:
        lr: The learning rate of `log(v)`, at most 1.

    Examples:
        Adam's first step has size `lr`, so the weights go from 0.5 to `0.5 * exp([-0.1, 0.1])`.

        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm, Uncertainty
        >>> balancer = Balancer([LossTerm("large"), LossTerm("small")], Uncertainty(lr=0.1))
        >>> x = torch.ones((), requires_grad=True)
        >>> for step in range(2):
        ...     report = balancer.backward({"large": 4 * x, "small": x / 4}, [x], step=step)
        >>> [round(weight, 3) for weight in report.weights.values()]
        [0.452, 0.553]

    References:
        Kendall, Gal and Cipolla, [Multi-Task Learning Using Uncertainty to Weigh Losses for Scene
        Geometry and Semantics](https://arxiv.org/abs/1705.07115), 2018
    """

    name = "uncertainty"
    extra_numbers = 3
    lr: float = 0.01

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("lr", self.lr, 1)


@dataclass(frozen=True, kw_only=True)
class DynamicWeightAverage(Weighting):
    """Dynamic weight averaging: a loss that fell slowly over the last period gets more weight.

    For a term with base weight `b` and normalised loss `L`, among `m` active terms:

        r      = mean(L over the last complete period) / |mean(L over the period before)|
        weight = b * m * softmax(r / temperature)

    The means are over the updates at which the term was active. `r` is 1 unless both exist.

    Attributes:
        temperature: The softmax's temperature. A lower one gives less even weights.
        every: The number of updates in a period. The paper's period is one epoch.

    Examples:
        One loss stays and the other halves, so the third step's weights are `2 * softmax([2, 1])`.

        >>> import torch
        >>> from torch_impl.balance import Balancer, DynamicWeightAverage, LossTerm
        >>> weighting = DynamicWeightAverage(temperature=0.5, every=1)
        >>> balancer = Balancer([LossTerm("slow"), LossTerm("fast")], weighting)
        >>> x = torch.ones((), requires_grad=True)
        >>> for step in range(3):
        ...     report = balancer.backward({"slow": x, "fast": x / 2**step}, [x], step=step)
        >>> [round(weight, 3) for weight in report.weights.values()]
        [1.462, 0.538]

    References:
        Liu, Johns and Davison, [End-to-End Multi-Task Learning with
        Attention](https://arxiv.org/abs/1803.10704), 2019
    """

    name = "dwa"
    extra_numbers = 3
    temperature: float = 2.0
    every: int = 100

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("temperature", self.temperature, zero=False)
        check_integer("every", self.every, 1)
