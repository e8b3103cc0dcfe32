"""Conflict-free inverse gradients."""

import numpy as np
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import default_context, noise_floor, norms_and_cosines
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def config(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """ConFIG: projects the gradients' sum onto the direction that has the same cosine with all of them.

    For the weighted gradients `u_1, ..., u_m`:

        U      = the matrix with rows u_i / norm(u_i)
        d      = pinv(U) @ ones(m)
        result = dot(sum_i u_i, d) / dot(d, d) * d

    Zero gradients are left out. If no direction has equal cosines, `d` is the least-squares solution.
    For two opposite gradients the result is zero.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The result is at 45 degrees to both gradients, though one is three times as long.

        >>> import torch
        >>> from torch_impl.balance import config
        >>> grads = torch.tensor([[1.0, 0.0], [0.0, 3.0]])
        >>> [round(x, 4) for x in (config(grads @ grads.T) @ grads).tolist()]
        [2.0, 2.0]

    References:
        Liu, Chu and Thuerey, [ConFIG: Towards Conflict-free Training of Physics Informed Neural
        Networks](https://arxiv.org/abs/2408.11104), 2025
    """
    return gram.new_tensor(coefficients(gram.tolist(), default_context(gram)))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    norms, inverses, cosines = norms_and_cosines(gram)
    values, vectors = np.linalg.eigh(cosines)
    significant = values > noise_floor(context)
    values, vectors = values[significant], vectors[:, significant]
    direction = vectors @ ((norms > 0) @ vectors / values)
    dots = cosines @ direction
    squared_length = direction @ dots
    length = norms @ dots / squared_length if squared_length > noise_floor(context) else 0.0
    return list((length * direction * inverses).tolist())
