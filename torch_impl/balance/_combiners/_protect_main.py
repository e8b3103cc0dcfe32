"""Projection against the main gradient alone."""

from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import context_of
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def protect_main(gram: Float[Tensor, "m m"], main: int = 0) -> Float[Tensor, "m"]:
    """The sum, after each gradient that opposes the main one has lost its component along it.

    Example:
        >>> import torch
        >>> grads = torch.tensor([[1.0, 0.0], [-5.0, 1.0]])
        >>> protect_main(grads @ grads.T) @ grads
        tensor([1., 1.])
    """
    return gram.new_tensor(coefficients(gram.tolist(), context_of(gram, range(len(gram))[main])))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    found, main = [1.0] * len(gram), context.main
    if main >= 0 and gram[main][main] > 0:
        found[main] -= sum(dot for dot in gram[main] if dot < 0) / gram[main][main]
    return found
