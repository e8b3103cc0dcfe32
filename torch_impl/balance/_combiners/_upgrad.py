"""Unconflicting projection of gradients."""

import numpy as np
import scipy.optimize
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import context_of, noise, polar, root
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def upgrad(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """Quinton and Rey (2024): the mean of the gradients, each projected so as to oppose none.

    The projection of `u_i` is `u_i + sum_j w_j u_j`, with the `w >= 0` that make it shortest.
    """
    return gram.new_tensor(coefficients(gram.tolist(), context_of(gram)))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    norms, inverses, cosines = polar(gram)
    added = np.zeros(len(norms))
    if cosines.min() < 0:
        factor = root(cosines, noise(context))
        for own in np.flatnonzero(cosines.min(axis=1) < 0):
            added += norms[own] * scipy.optimize.nnls(factor, -factor[:, own])[0]
    return list(((1 + added * inverses) / len(norms)).tolist())
