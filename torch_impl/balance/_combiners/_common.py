"""Helpers that several combiners share."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance import _geometry
from twinspec.balance import NOISE_ROUNDINGS, CombinerContext

Vector = Float[np.ndarray, "m"]
Square = Float[np.ndarray, "m m"]


def default_context(gram: Float[Tensor, "m m"], main: int = -1) -> CombinerContext:
    """The context of a combiner that is called directly, outside a balancer."""
    return CombinerContext(0, 0, main, len(gram), torch.finfo(gram.dtype).eps)


def norms_and_cosines(gram: _geometry.Matrix) -> tuple[Vector, Vector, Square]:
    """Norms, their inverses and cosines. A zero gradient has inverse 0, and is orthogonal to all."""
    norms, cosines = _geometry.norms(gram), np.array(_geometry.cosines(gram))
    np.fill_diagonal(cosines, 1)
    return np.array(norms), np.array([x and 1 / x for x in norms]), cosines


def noise_floor(context: CombinerContext) -> float:
    return float(NOISE_ROUNDINGS * context.num_active * context.epsilon)


def regularized_root(cosines: Square, floor: float) -> Square:
    """Returns `R` with `R.T @ R == cosines`, after raising each eigenvalue to at least `floor`."""
    values, vectors = np.linalg.eigh(cosines)
    return np.asarray(vectors * np.sqrt(np.maximum(values, floor))).T
