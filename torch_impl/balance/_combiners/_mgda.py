"""The multiple-gradient descent algorithm."""

import scipy.optimize
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import context_of, noise, polar, root
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def mgda(gram: Float[Tensor, "m m"]) -> Float[Tensor, "m"]:
    """Désidéri (2012): the shortest vector in the gradients' convex hull, found exactly.

    It is `x / sum(x)` for the `x >= 0` that minimises `x' gram x / 2 - sum(x)`.
    """
    return gram.new_tensor(coefficients(gram.tolist(), context_of(gram)))


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    norms, inverses, cosines = polar(gram)
    shares = (norms == 0).astype(float)
    if norms.all():
        factor, target = root(cosines, noise(context)), inverses / inverses.max()
        # The factor's rows are orthogonal, so this solves factor' y = target.
        solved = factor @ target / (factor * factor).sum(axis=1)
        shares = scipy.optimize.nnls(factor, solved)[0] * target
    return list((shares / shares.sum()).tolist())
