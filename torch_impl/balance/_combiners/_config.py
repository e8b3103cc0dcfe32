"""Conflict-free inverse gradients."""

import numpy as np
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import context_of, noise, polar
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def config(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """Liu et al. (2025): the direction with one cosine to all gradients, times the sum's part along it.

    Where there is no such direction it is the nearest by least squares, and 0 for two opposites.
    """
    return gram.new_tensor(coefficients(gram.tolist(), context_of(gram)))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    norms, inverses, cosines = polar(gram)
    values, vectors = np.linalg.eigh(cosines)
    real = values > noise(context)
    values, vectors = values[real], vectors[:, real]
    direction = vectors @ ((norms > 0) @ vectors / values)
    overlaps = cosines @ direction
    squared_length = direction @ overlaps
    length = norms @ overlaps / squared_length if squared_length > noise(context) else 0.0
    return list((length * direction * inverses).tolist())
