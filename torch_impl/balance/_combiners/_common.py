"""What several combiners do."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance import _geometry
from twinspec.balance import NOISE_ROUNDINGS, CombinerContext

Vector = Float[np.ndarray, "m"]
Square = Float[np.ndarray, "m m"]


def context_of(gram: Float[Tensor, "m m"], main: int = -1) -> CombinerContext:
    """For a combiner that is called as a function."""
    return CombinerContext(0, 0, main, len(gram), torch.finfo(gram.dtype).eps)


def polar(gram: _geometry.Matrix) -> tuple[Vector, Vector, Square]:
    """Norms, their inverses and cosines. A zero gradient has inverse 0, and is orthogonal to all."""
    norms, cosines = _geometry.norms(gram), np.array(_geometry.cosines(gram))
    np.fill_diagonal(cosines, 1)
    return np.array(norms), np.array([x and 1 / x for x in norms]), cosines


def noise(context: CombinerContext) -> float:
    return float(NOISE_ROUNDINGS * context.members * context.epsilon)


def root(cosines: Square, least: float) -> Square:
    """`root' root` is `cosines`, but never so flat that rounding error passes for a direction."""
    values, vectors = np.linalg.eigh(cosines)
    return np.asarray(vectors * np.sqrt(np.maximum(values, least))).T
