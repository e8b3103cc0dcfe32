"""Projecting conflicting gradients."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._geometry import Matrix
from torch_impl.balance._random import random_permutations
from twinspec.balance import CombinerContext


def pcgrad(
    gram: Float[Tensor, "m m"], orders: Sequence[Sequence[int]] | None = None
) -> Float[Tensor, "m"]:
    """PCGrad: sums the gradients, after projecting each off the others that it conflicts with.

    For the weighted gradients `u_1, ..., u_m`:

        v_i = u_i
        for each j in orders[i] other than i:
            v_i = v_i - min(dot(v_i, u_j), 0) / dot(u_j, u_j) * u_j
        result = sum_i v_i

    A zero `u_j` is skipped. A `Balancer` draws new orders at each step, from its seed and the step.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.
        orders: For each gradient, a permutation of the `m` rows. By default each is `0, ..., m - 1`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The gradients become `[0.5, 0.5]` and `[0, 1]`.

        >>> import torch
        >>> from torch_impl.balance import pcgrad
        >>> grads = torch.tensor([[1.0, 0.0], [-1.0, 1.0]])
        >>> [round(x, 4) for x in (pcgrad(grads @ grads.T) @ grads).tolist()]
        [0.5, 1.5]

    References:
        Yu, Kumar, Gupta, Levine, Hausman and Finn, [Gradient Surgery for Multi-Task
        Learning](https://arxiv.org/abs/2001.06782), 2020
    """
    return gram.new_tensor(
        _project(gram.tolist(), [range(len(gram))] * len(gram) if orders is None else orders)
    )


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    return _project(gram, random_permutations(context.seed, context.step, len(gram)))


def _project(gram: Matrix, orders: Sequence[Sequence[int]]) -> list[float]:
    result = [1.0] * len(gram)
    for own, order in enumerate(orders):
        dots = gram[own]  # Between the projected gradient and each original one.
        for other in order:
            if other != own and dots[other] < 0 < gram[other][other]:
                amount = -dots[other] / gram[other][other]
                result[other] += amount
                dots = [x + amount * dot for x, dot in zip(dots, gram[other], strict=True)]
    return result
