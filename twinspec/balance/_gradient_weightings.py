"""The settings and formulas of the weightings that use each term's gradient."""

from dataclasses import dataclass
from typing import Any

from twinspec.balance._weighting import Weighting
from twinspec.checks import check_integer, check_number, unwrap_numbers


@dataclass(frozen=True, kw_only=True)
class GradientStatistics(Weighting):
    """Scales each gradient to the main gradient's norm. It is this project's own rule, with no paper.

    For a term with base weight `b`, whose normalised loss has the gradient `g`:

        weight = b * clip(norm(g_main) / norm(g), low, high)

    The main term's weight is `b`. The ratio is 1 if both norms are 0, and while the main term is
    inactive. There is no moving average, so it needs each term's gradient at every step.

    Attributes:
        low: The smallest factor.
        high: The largest factor.

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, GradientStatistics, LossTerm
        >>> terms = [LossTerm("fit", main=True), LossTerm("steep"), LossTerm("flat")]
        >>> x = torch.ones((), requires_grad=True)
        >>> losses = {"fit": x, "steep": 4 * x, "flat": x / 100}
        >>> Balancer(terms, GradientStatistics(high=10)).backward(losses, [x], step=0).weights
        {'fit': 1.0, 'steep': 0.25, 'flat': 10.0}
    """

    name = "gradient_statistics"
    needs_main = True
    low: float = 0.05
    high: float = 20.0

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("high", self.high, zero=False)
        check_number("low", self.low, self.high)

    def _reads_gradients(self, step: Any) -> Any:
        return True


@dataclass(frozen=True, kw_only=True)
class _Periodic(Weighting):
    every: int
    retention: float = 0.9

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_integer("every", self.every, 1)
        check_number("retention", self.retention, 1)

    def _reads_gradients(self, step: Any) -> Any:
        return step % self.every == 0


@dataclass(frozen=True, kw_only=True)
class Annealing(_Periodic):
    """Learning rate annealing for physics-informed networks, which keeps small gradients in play.

    For a term with base weight `b`, whose normalised loss has the gradient `g`:

        s      = retention * s + (1 - retention) * max|g_main| / mean|s * g|
        weight = b * s

    `s` starts at 1, and is updated at the steps that are multiples of `every`. It does not change for
    the main term, an inactive term or a zero gradient. While the main term is inactive, the ratio is 1.

    The maximum and the mean are over the parameters with two or more axes, or over all if there are no
    such. With `features`, they are over the trunk's outputs. The mean is that of each tensor's mean.

    Attributes:
        every: The number of steps between updates of `s`. Only those steps need each term's gradient.
        retention: The decay of the moving average, from 0 to 1.

    Examples:
        Here `max|g_main|` is 4 and `mean|g|` is 0.2, so `s = 0.9 + 0.1 * 4 / 0.2`.

        >>> import torch
        >>> from torch_impl.balance import Annealing, Balancer, LossTerm
        >>> balancer = Balancer([LossTerm("pde", main=True), LossTerm("boundary")], Annealing())
        >>> x = torch.ones(2, requires_grad=True)
        >>> losses = {"pde": 4 * x[0] + x[1], "boundary": 0.1 * x[0] + 0.3 * x[1]}
        >>> round(balancer.backward(losses, [x], step=0).weights["boundary"], 3)
        2.9

    References:
        Wang, Teng and Perdikaris, [Understanding and mitigating gradient pathologies in
        physics-informed neural networks](https://arxiv.org/abs/2001.04536), 2021
    """

    name = "annealing"
    needs_main = True
    reads_magnitudes = True
    every: int = 10


@dataclass(frozen=True, kw_only=True)
class GradientNorms(_Periodic):
    """Moves the weights toward those that give all gradients the same norm.

    For a term with base weight `b`, whose normalised loss has the gradient `g`:

        s      = retention * s + (1 - retention) * sum_j norm(g_j) / norm(g)
        weight = b * s

    The jaxpi library takes the mean of the norms, so for `m` terms its weights are `1 / m` of these.
    The sum is over the active terms. `s` starts at 1, and is updated at the steps that are multiples
    of `every`. It does not change for an inactive term or a zero gradient.

    Attributes:
        every: The number of steps between updates of `s`. Only those steps need each term's gradient.
        retention: The decay of the moving average, from 0 to 1.

    Examples:
        The norms are 4 and 1. With no moving average, both weighted gradients get the norm 5.

        >>> import torch
        >>> from torch_impl.balance import Balancer, GradientNorms, LossTerm
        >>> balancer = Balancer([LossTerm("steep"), LossTerm("flat")], GradientNorms(retention=0))
        >>> x = torch.ones((), requires_grad=True)
        >>> balancer.backward({"steep": 4 * x, "flat": x}, [x], step=0).weights
        {'steep': 1.25, 'flat': 5.0}

    References:
        Wang, Sankaran, Wang and Perdikaris, [An Expert's Guide to Training Physics-informed Neural
        Networks](https://arxiv.org/abs/2308.08468), 2023
    """

    name = "gradient_norms"
    every: int = 1000


@dataclass(frozen=True, kw_only=True)
class GradNorm(Weighting):
    """GradNorm: learns weights that give a larger gradient to a term whose loss falls slowly.

    For a term with base weight `b`, normalised loss `L` and gradient `g`, with `s` starting at 1:

        weight = b * s
        G      = s * norm(g)
        r      = |L / first| / mean|L / first|
        then s takes one Adam step on sum|G - stop_gradient(mean(G) * r**alpha)|

    After that step, `s` is raised to at least 0.001 and rescaled to a mean of 1. The means and the sum
    are over the active terms, and `first` is the term's first loss that was finite and not 0.

    `s` is in the balancer's state, not in your optimizer. Its Adam has betas of 0.9 and 0.999 and no
    epsilon. The paper takes the norms at the last shared layer; pass that as `shared` to do the same.

    Attributes:
        alpha: How strongly slow terms are favoured. With 0, all gradients are pulled to one norm.
        lr: The learning rate of `s`.

    Examples:
        Adam's first step has size `lr`, and lowers the weight of the larger gradient.

        >>> import torch
        >>> from torch_impl.balance import Balancer, GradNorm, LossTerm
        >>> balancer = Balancer([LossTerm("steep"), LossTerm("flat")], GradNorm(lr=0.1))
        >>> x = torch.ones((), requires_grad=True)
        >>> for step in range(2):
        ...     report = balancer.backward({"steep": 4 * x, "flat": x}, [x], step=step)
        >>> [round(weight, 3) for weight in report.weights.values()]
        [0.9, 1.1]

    References:
        Chen, Badrinarayanan, Lee and Rabinovich, [GradNorm: Gradient Normalization for Adaptive Loss
        Balancing in Deep Multitask Networks](https://arxiv.org/abs/1711.02257), 2018
    """

    name = "gradnorm"
    extra_numbers = 3
    alpha: float = 1.5
    lr: float = 0.025

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_number("alpha", self.alpha)
        check_number("lr", self.lr)

    def _reads_gradients(self, step: Any) -> Any:
        return True
