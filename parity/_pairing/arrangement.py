"""The change of layout from an array of the left model to one of the right model."""

import math
from typing import Any, NamedTuple

import numpy as np


class Regrouping(NamedTuple):
    """Views an axis as matrices of these `sizes`, whose entries are runs of `width`, and transposes each.

    That turns the two halves of each head into pairs of neighbours, or a fused QKV into one for each head.
    """

    axis: int
    sizes: tuple[int, int]
    width: int = 1

    def of(self, array: Any, *, undoes: bool = False) -> Any:
        shape, sizes = tuple(array.shape), self.sizes[:: -1 if undoes else 1]
        split = array.reshape(-1, *sizes, self.width * math.prod(shape[self.axis + 1 :]))
        return split.swapaxes(1, 2).reshape(shape)


class Arrangement(NamedTuple):
    """An invertible change of layout: regroup, reverse the spatial axes if `flipped`, permute, reshape.

    It works on NumPy arrays and traced JAX arrays and, unless `flipped`, on tensors.
    """

    left_shape: tuple[int, ...]
    axes: tuple[int, ...]
    right_shape: tuple[int, ...]
    flipped: bool = False
    regrouping: Regrouping | None = None

    @property
    def reordered_shape(self) -> tuple[int, ...]:
        return tuple(self.left_shape[axis] for axis in self.axes)

    @property
    def is_transposed(self) -> bool:
        nontrivial = [axis for axis in self.axes if self.left_shape[axis] > 1]
        return nontrivial != sorted(nontrivial) or self.flipped

    @property
    def fits(self) -> bool:
        """Whether the reshape only splits or merges axes, as when a width is split into heads."""
        ours, theirs = (
            np.cumprod([1, *shape]).tolist() for shape in (self.reordered_shape, self.right_shape)
        )
        return ours[-1] == theirs[-1] and (set(ours) <= set(theirs) or set(theirs) <= set(ours))

    def to_right(self, array: Any) -> Any:
        array = self.regrouping.of(array) if self.regrouping else array
        return _transposed(self._flip(array), self.axes).reshape(self.right_shape)

    def to_left(self, array: Any) -> Any:
        reordered = array.reshape(self.reordered_shape)
        array = self._flip(_transposed(reordered, tuple(np.argsort(self.axes).tolist())))
        return self.regrouping.of(array, undoes=True) if self.regrouping else array

    def _flip(self, array: Any) -> Any:
        return array[..., *[slice(None, None, -1)] * (array.ndim - 2)] if self.flipped else array


def _transposed(array: Any, axes: tuple[int, ...]) -> Any:
    if axes == in_order(len(axes)):
        return array
    return array.permute(axes) if hasattr(array, "permute") else array.transpose(axes)


def in_order(ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim))


def channels_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1) if ndim >= 3 else in_order(ndim)


def batch_first(ndim: int) -> tuple[int, ...]:
    return (1, 0, *range(2, ndim)) if ndim >= 3 else in_order(ndim)
