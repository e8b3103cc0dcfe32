"""Projecting conflicting gradients."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._draws import visiting_orders
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def pcgrad(
    gram: Float[Tensor, "m m"], orders: Sequence[Sequence[int]] | None = None
) -> Float[Tensor, "m"]:
    """Yu et al. (2020): each gradient loses its component along each other one that it opposes.

    Gradient `i` meets the others in the order `orders[i]`, by default as they stand. The results add.
    """
    return gram.new_tensor(
        _project(gram.tolist(), [range(len(gram))] * len(gram) if orders is None else orders)
    )


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    return _project(gram, visiting_orders(context.seed, context.step, len(gram)))


def _project(gram: Matrix, orders: Sequence[Sequence[int]]) -> list[float]:
    found = [1.0] * len(gram)
    for own, order in enumerate(orders):
        overlaps = gram[own]  # of the gradient as projected so far, with each original one
        for other in order:
            if other != own and overlaps[other] < 0 < gram[other][other]:
                amount = -overlaps[other] / gram[other][other]
                found[other] += amount
                overlaps = [x + amount * dot for x, dot in zip(overlaps, gram[other], strict=True)]
    return found
