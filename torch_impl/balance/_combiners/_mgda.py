"""The multiple-gradient descent algorithm."""

import scipy.optimize
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import (
    default_context,
    noise_floor,
    norms_and_cosines,
    regularized_root,
)
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def mgda(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """MGDA: finds the vector of least norm in the gradients' convex hull.

    For the weighted gradients `u_1, ..., u_m`:

        c      = argmin norm(sum_i c_i * u_i), subject to c >= 0 and sum(c) = 1
        result = sum_i c_i * u_i

    It is solved exactly, as `c = x / sum(x)` for the `x >= 0` that minimises `x @ gram @ x / 2 - sum(x)`.
    The result favours the smallest gradient, and is zero if any gradient is zero.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The coefficients are 0.8 for the smaller gradient and 0.2 for the larger.

        >>> import torch
        >>> from torch_impl.balance import mgda
        >>> grads = torch.tensor([[1.0, 0.0], [0.0, 2.0]])
        >>> [round(x, 4) for x in (mgda(grads @ grads.T) @ grads).tolist()]
        [0.8, 0.4]

    References:
        Désidéri, [Multiple-gradient descent algorithm (MGDA) for multiobjective
        optimization](https://www.sciencedirect.com/science/article/pii/S1631073X12000738), 2012
    """
    return gram.new_tensor(coefficients(gram.tolist(), default_context(gram)))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    norms, inverses, cosines = norms_and_cosines(gram)
    unnormalized = (norms == 0).astype(float)
    if norms.all():
        factor, target = regularized_root(cosines, noise_floor(context)), inverses / inverses.max()
        # The factor's rows are orthogonal, so this solves factor.T @ y = target.
        solved = factor @ target / (factor * factor).sum(axis=1)
        unnormalized = scipy.optimize.nnls(factor, solved)[0] * target
    return list((unnormalized / unnormalized.sum()).tolist())
