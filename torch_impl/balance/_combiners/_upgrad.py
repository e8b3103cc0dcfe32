"""Unconflicting projection of gradients."""

import numpy as np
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


def upgrad(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """UPGrad: averages the gradients, after projecting each so that it conflicts with none.

    For the weighted gradients `u_1, ..., u_m`:

        v_i    = the v nearest to u_i with dot(v, u_j) >= 0 for all j
        result = mean_i v_i

    Each projection is solved exactly, as `v_i = u_i + sum_j w_j * u_j` with the `w >= 0` that minimises
    its norm. The result is on the scale of a mean, not of a sum.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The gradients become `[0.5, 0.5]` and `[0, 1]`.

        >>> import torch
        >>> from torch_impl.balance import upgrad
        >>> grads = torch.tensor([[1.0, 0.0], [-1.0, 1.0]])
        >>> [round(x, 4) for x in (upgrad(grads @ grads.T) @ grads).tolist()]
        [0.25, 0.75]

    References:
        Quinton and Rey, [Jacobian Descent for Multi-Objective
        Optimization](https://arxiv.org/abs/2406.16232), 2024
    """
    return gram.new_tensor(coefficients(gram.tolist(), default_context(gram)))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    norms, inverses, cosines = norms_and_cosines(gram)
    added = np.zeros(len(norms))
    if cosines.min() < 0:
        factor = regularized_root(cosines, noise_floor(context))
        for own in np.flatnonzero(cosines.min(axis=1) < 0):
            added += norms[own] * scipy.optimize.nnls(factor, -factor[:, own])[0]
    return list(((1 + added * inverses) / len(norms)).tolist())
