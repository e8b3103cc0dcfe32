"""A new model's norms hold only ones and zeros, under which many faults change nothing."""

import numpy as np

from parity._core.arrays import Array, is_inexact
from parity._models.model import Model
from parity._pairing.by_execution import values_of

NOTE = (
    "The two agree on the weights as they are, because some hold one value throughout, as a new "
    "norm's do. This report is for random values in those."
)


def randomised(model: Model, seed: int) -> dict[str, Array]:
    """Other values for each learned array that has only one. They are exact in every dtype."""
    rng, arrays = np.random.default_rng(seed), {}
    for name in (*model.parameters, *model.statistics):
        array = values_of(model, name)
        if (
            is_inexact(array)
            and array.size
            and array.flat[0] in (0, 1)
            and (array == array.flat[0]).all()
        ):
            # A statistic of 0 may be a variance, which must not fall below that.
            steps = rng.integers(1 if name in model.statistics else -16, 17, array.shape)
            arrays[name] = np.asarray(array + steps / 64).astype(array.dtype)
    return arrays
