"""The hint for outputs that differ only at padded positions."""

from collections.abc import Callable

import numpy as np

from parity._core.accept import aligned
from parity._core.arrays import Array
from parity._core.conventions import padding_polarity
from parity._core.mathematics import ValueComparison
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity
from parity._core.tolerance import distance
from parity._hints.hint import NO_HINT, Hint


def from_padding(
    compared: ValueComparison, is_weight: Callable[[KeyPath], bool] = lambda _: False
) -> Hint:
    """Any argument of zeros and ones may be the mask. It is 0 at padding, unless its name says 1."""
    outputs = [quantity for quantity in compared.failures if quantity.kind == "output"]
    inputs = compared.pair[0].inputs

    def agrees_at(is_real: Array, quantity: Quantity) -> bool:
        ours, theirs = compared.values(quantity)
        if (mask := aligned(is_real, ours.shape)) is None:
            return False
        fails = distance(ours, theirs) > compared.allowed(quantity)
        return bool(np.where(mask, ours, 0).any() and not (fails & mask).any())

    for path, array in inputs.stored.items() if outputs else ():
        if is_weight(path) or array.ndim < 2 or not np.isin(array, (0, 1)).all():
            continue
        keeps = padding_polarity(path.name) is not False
        if all(agrees_at((array != 0) == keeps, quantity) for quantity in outputs):
            mask = path.name if keeps else f"{path.name} == 0"
            return Hint(
                "padded_positions",
                f"The outputs differ only where {path.name} is {int(not keeps)}. If that is padding, "
                f"pass `accept=parity.Accept(only_at={mask})`.",
            )
    return NO_HINT
