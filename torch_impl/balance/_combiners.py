"""From the Gram matrix of `m` gradients to the `m` coefficients of their combination.

The matrices are tiny, so the work is done on the host, where a call costs least. Every rule reads
only norms and cosines, so none depends on the gradients' scale.
"""

from collections.abc import Sequence

import numpy as np
import scipy.optimize
import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance import _geometry
from twinspec.balance import NOISE_ROUNDINGS

Vector = Float[np.ndarray, "m"]
Matrix = Float[np.ndarray, "m m"]


def protect_main(gram: Float[Tensor, "m m"], main: int = 0) -> Float[Tensor, "m"]:
    """The sum, after each gradient that opposes the main one has lost its component along it.

    Example:
        >>> grads = torch.tensor([[1.0, 0.0], [-5.0, 1.0]])
        >>> protect_main(grads @ grads.T) @ grads
        tensor([1., 1.])
    """
    dots = gram[main].tolist()
    coefficients = [1.0] * len(dots)
    if dots[main] > 0:
        coefficients[main] -= sum(dot for dot in dots if dot < 0) / dots[main]
    return gram.new_tensor(coefficients)


def pcgrad(
    gram: Float[Tensor, "m m"], orders: Sequence[Sequence[int]] | None = None
) -> Float[Tensor, "m"]:
    """Yu et al. (2020): each gradient loses its component along each other one that it opposes.

    Gradient `i` meets the others in the order `orders[i]`, by default as they stand. The results add.
    """
    dots, count = gram.tolist(), len(gram)
    coefficients = [1.0] * count
    for own in range(count):
        overlaps = dots[own]  # of the gradient as projected so far, with each original one
        for other in range(count) if orders is None else orders[own]:
            if other != own and overlaps[other] < 0 < dots[other][other]:
                amount = -overlaps[other] / dots[other][other]
                coefficients[other] += amount
                overlaps = [x + amount * dot for x, dot in zip(overlaps, dots[other], strict=True)]
    return gram.new_tensor(coefficients)


def upgrad(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """Quinton and Rey (2024): the mean of the gradients, each projected so as to oppose none.

    The projection of `u_i` is `u_i + sum_j w_j u_j`, with the `w >= 0` that make it shortest.
    """
    norms, inverses, cosines = _polar(gram)
    added = np.zeros(len(norms))
    if cosines.min() < 0:
        root = _root(cosines, _noise(gram))
        for own in np.flatnonzero(cosines.min(axis=1) < 0):
            added += norms[own] * scipy.optimize.nnls(root, -root[:, own])[0]
    return _like(gram, (1 + added * inverses) / len(norms))


def config(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """Liu et al. (2025): the direction with one cosine to all gradients, times the sum's part along it.

    Where there is no such direction it is the nearest by least squares, and 0 for two opposites.
    """
    norms, inverses, cosines = _polar(gram)
    values, vectors = np.linalg.eigh(cosines)
    noise = _noise(gram)
    values, vectors = values[values > noise], vectors[:, values > noise]
    direction = vectors @ ((norms > 0) @ vectors / values)
    overlaps = cosines @ direction
    squared_length = direction @ overlaps
    length = norms @ overlaps / squared_length if squared_length > noise else 0.0
    return _like(gram, length * direction * inverses)


def mgda(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """Désidéri (2012): the shortest vector in the gradients' convex hull, found exactly.

    It is `x / sum(x)` for the `x >= 0` that minimises `x' gram x / 2 - sum(x)`.
    """
    norms, inverses, cosines = _polar(gram)
    if not norms.all():
        return _like(gram, (norms == 0) / np.sum(norms == 0))
    root = _root(cosines, _noise(gram))
    target = inverses / inverses.max()
    # The root's rows are orthogonal, so this solves root' y = target.
    shares = scipy.optimize.nnls(root, root @ target / (root * root).sum(axis=1))[0] * target
    return _like(gram, shares / shares.sum())


def _polar(gram: Tensor) -> tuple[Vector, Vector, Matrix]:
    """Norms, their inverses and cosines. A zero gradient has inverse 0, and is orthogonal to all."""
    dots = gram.tolist()
    lengths, angles = _geometry.norms(dots), _geometry.cosines(dots)
    for index, row in enumerate(angles):
        row[index] = 1.0
    return np.array(lengths), np.array([x and 1 / x for x in lengths]), np.array(angles)


def _noise(gram: Tensor) -> float:
    return NOISE_ROUNDINGS * len(gram) * torch.finfo(gram.dtype).eps


def _root(cosines: Matrix, noise: float) -> Matrix:
    """`root' root` is `cosines`, but never so flat that rounding error passes for a direction."""
    values, vectors = np.linalg.eigh(cosines)
    return np.asarray(vectors * np.sqrt(np.maximum(values, noise))).T


def _like(gram: Tensor, coefficients: Vector) -> Float[Tensor, "m"]:
    return gram.new_tensor(coefficients.tolist())
