"""Randomises weights that are all ones or all zeros, as in a new norm, since those hide many bugs."""

import numpy as np

from parity._core.arrays import Array, is_inexact
from parity._models.model import Model
from parity._pairing.by_execution import values_of

NOTE = (
    "The models agree on their current weights, but only because some are all ones or all zeros, as "
    "in a newly initialised norm. This report uses random values for those weights."
)


def randomised(model: Model, seed: int) -> dict[str, Array]:
    """Random values, exact in bfloat16, for each weight or statistic that is all 0 or all 1."""
    rng, arrays = np.random.default_rng(seed), {}
    for name in (*model.parameters, *model.statistics):
        array = values_of(model, name)
        if (
            is_inexact(array)
            and array.size
            and array.flat[0] in (0, 1)
            and (array == array.flat[0]).all()
        ):
            # A statistic of 0 may be a variance, which must not become negative.
            steps = rng.integers(1 if name in model.statistics else -16, 17, array.shape)
            arrays[name] = np.asarray(array + steps / 64).astype(array.dtype)
    return arrays
