"""How one side's array is laid out on the other side."""

from typing import Any, NamedTuple

import numpy as np


class Arrangement(NamedTuple):
    """Reorder torch's axes, reverse the leading `flipped` of them, then reshape. Invertible.

    It uses array methods alone, so it serves NumPy arrays and traced JAX arrays alike.
    """

    torch_shape: tuple[int, ...]
    axes: tuple[int, ...]
    flax_shape: tuple[int, ...]
    flipped: int = 0

    @property
    def reordered_shape(self) -> tuple[int, ...]:
        return tuple(self.torch_shape[axis] for axis in self.axes)

    @property
    def fits(self) -> bool:
        """Whether the reshape only splits or merges axes, as between a width and heads."""
        ours, theirs = (
            np.cumprod([1, *shape]).tolist() for shape in (self.reordered_shape, self.flax_shape)
        )
        return ours[-1] == theirs[-1] and (set(ours) <= set(theirs) or set(theirs) <= set(ours))

    def to_flax(self, array: Any) -> Any:
        return self._flip(array.transpose(self.axes)).reshape(self.flax_shape)

    def to_torch(self, array: Any) -> Any:
        return self._flip(array.reshape(self.reordered_shape)).transpose(
            np.argsort(self.axes).tolist()
        )

    def _flip(self, array: Any) -> Any:
        return array[(slice(None, None, -1),) * self.flipped] if self.flipped else array


def in_order(ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim))


def channels_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1) if ndim >= 3 else in_order(ndim)


def batch_first(ndim: int) -> tuple[int, ...]:
    return (1, 0, *range(2, ndim)) if ndim >= 3 else in_order(ndim)
