"""Makes other valid arguments from the example's: with other rows, more tokens, or padding.

What an argument means is unknown, so every new value is one that the example already holds there. Only
masks and positions are recognised, and rebuilt.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from parity._core.arrays import Array, is_constant, is_inexact, widened
from parity._core.conventions import is_positions, padding_polarity
from parity._core.pytrees import KeyPath

Arrays = dict[KeyPath, Array]

_MASKED = -1e4  # the highest score that an additive mask uses to hide a token


class Sequence(NamedTuple):
    """The axes that grow together, by argument. Two axes of one argument are a mask's."""

    length: int
    axes: Mapping[KeyPath, tuple[int, ...]]


class Example:
    """The array arguments, of which the first is taken to be the data.

    Attributes:
        arrays: The arguments, with real tokens in place of any padding.
        masks: The value that each padding mask has at real tokens.
        obstacle: Why no variation can be made, or "".
    """

    def __init__(self, given: Arrays, only_at: Array | None, seed: int) -> None:
        self.arrays, self._seed = {p: x for p, x in given.items() if x.ndim and x.size}, seed
        self._data = next(iter(self.arrays), None)
        flags = {p: x for p, x in self.arrays.items() if p != self._data and is_mask(x)}
        polarities = {p: self._polarity(p) for p, x in flags.items() if x.ndim == 2}
        self.masks = {p: keeps for p, keeps in polarities.items() if keeps is not None}
        named = {
            path: keeps
            for path in polarities
            for keeps in (True, False)
            if only_at is not None
            and np.array_equal(((flags[path] != 0) == keeps).squeeze(), only_at.squeeze())
        }
        self.masks = {p: k for p, k in (self.masks | named).items() if flags[p].min() >= 0}
        self.unnamed_masks = [p for p in polarities if p not in self.masks and "mask" in p.name]
        self.obstacle = ""
        if only_at is not None and not named:
            self.obstacle = (
                "`only_at` is not one of the arguments, so no other shape was tried. Pass the padding "
                "mask to the models too."
            )
        for mask in self.masks:
            self.arrays |= self._unpadded(mask)

    @property
    def rows(self) -> int | None:
        data = self.arrays.get(self._data)  # type: ignore[arg-type]
        return len(data) if data is not None and data.ndim > 1 else None

    def with_rows(self, count: int) -> Arrays:
        """A further row is an earlier one with its tokens shuffled, or its values scaled."""
        rng, rows, arrays = np.random.default_rng(self._seed), self.rows or 0, dict(self.arrays)
        for path, array in self.arrays.items():
            if len(array) == rows:
                arrays[path] = new = array[np.arange(count) % rows]
                if path == self._data and is_inexact(new):
                    new[rows:] = _scaled(new[rows:], rng)
                elif path == self._data:
                    new[rows:] = rng.permuted(new[rows:], axis=-1)
        return arrays

    def sequences(self, counted: Collection[int], *, has_channels: bool) -> list[Sequence]:
        """The axes that may be sequences. `counted` are the lengths that the models count positions to."""
        found: dict[tuple[int, int], KeyPath] = {}
        for path, array in self.arrays.items():
            is_tokens = array.dtype.kind in "iu" and (path == self._data or not is_mask(array))
            if is_tokens and array.ndim == 2:
                axes = [1]
            elif path != self._data or array.ndim > 3:  # an image is never lengthened
                axes = []
            elif array.ndim == 3 and has_channels:
                axes = [2, 1]
            else:
                is_first = is_tokens or (array.ndim > 1 and len(array) in counted)
                is_second = array.ndim == 3 and (array.shape[1] in counted or not is_first)
                axes = [1] if is_second else [0] * is_first
            for axis in axes:
                found.setdefault((array.shape[axis], axis), path)
        sequences = (self._sequence(path, axis) for (_, axis), path in found.items())
        return [sequence for sequence in sequences if sequence]

    def with_length(self, arrays: Arrays, sequence: Sequence, length: int) -> Arrays:
        """A shorter variation is a prefix of a longer one, so that a failing length can be bisected."""
        old, longer = sequence.length, dict(arrays)
        picks = np.random.default_rng(self._seed).random(length - old) * old
        indices = np.concatenate([np.arange(old), picks.astype(int)])
        for path, array in arrays.items():
            if path in sequence.axes:
                longer[path] = self._lengthened(path, array, sequence.axes[path], indices)
            elif array.dtype.kind in "iu" and array.ndim == 1 and array.max() == old:
                longer[path] = np.where(array == old, length, array)  # each row's length
        return longer

    def padded(
        self, arrays: Arrays, mask: KeyPath, side: str, pad_id: int | None
    ) -> tuple[Arrays, Array]:
        """Returns the arguments with a third of the last row as padding, and where the real tokens are.

        Without `pad_id` the padding holds other tokens of its row.
        """
        is_real = np.ones(arrays[mask].shape, bool)
        count = np.size(is_real, 1) // 3 | 1  # odd, so that it fills no whole block
        is_real[-1, slice(count) if side == "left" else slice(-count, None)] = False
        arrays = arrays | self._marked(mask, is_real)
        if (path := self._data_of(mask)) is not None:
            arrays[path] = data = arrays[path].copy()
            filling = (
                data[:, ::-1][~is_real] if pad_id is None else 0 if is_inexact(data) else pad_id
            )
            data[~is_real] = filling
        return arrays, is_real

    def _polarity(self, path: KeyPath) -> bool | None:
        """Unless the name says, a value that fills the mask marks real tokens. Zeros may be no mask."""
        mask, data = self.arrays[path], next(iter(self.arrays.values()))
        if (named := padding_polarity(path.name)) is not None:
            return named
        is_clear = is_constant(mask) and (mask.dtype == bool or mask.flat[0] == 1)
        return bool(mask.flat[0]) if is_clear and mask.shape == data.shape[:2] else None

    def _sequence(self, data: KeyPath, axis: int) -> Sequence | None:
        length = self.arrays[data].shape[axis]
        axes: dict[KeyPath, tuple[int, ...]] = {data: (axis,)}
        for path, array in self.arrays.items():
            found = [at for at, size in enumerate(array.shape) if size == length]
            if axis and len(array) == self.rows:
                found = [at for at in found if at]
            if is_inexact(array) and array.ndim > 1 and not is_mask(array) and axis != 2:
                found = [at for at in found if at < array.ndim - 1]  # the last holds features
            if length == 1:  # any other axis of size 1 is broadcast
                found = [axis] * (array.shape[:2] == self.arrays[data].shape[:2])
            if found and path != data:
                axes[path] = tuple(found[-2:] if is_mask(array) else found[:1])
                if len(axes[path]) == 2 and not _is_banded(array, axes[path]):
                    return None
        return Sequence(length, axes)

    def _lengthened(
        self, path: KeyPath, array: Array, axes: tuple[int, ...], indices: Array
    ) -> Array:
        axis, old, steps = axes[0], array.shape[axes[0]], np.arange(len(indices))
        if len(axes) == 2:
            gaps = np.clip(steps[:, None] - steps, 1 - old, old - 1)
            square = np.moveaxis(array, axes, (-2, -1))[..., gaps.clip(0), (-gaps).clip(0)]
            return np.ascontiguousarray(np.moveaxis(square, (-2, -1), axes))
        longer = array.take(indices, axis)
        new = np.moveaxis(longer, axis, 0)[old:]
        if path == self._data:
            if is_inexact(array):  # or repeated tokens would tie
                new[...] = _scaled(new, np.random.default_rng(self._seed))
        elif is_mask(array):
            values, counts = np.unique(array, return_counts=True)
            longer[...] = values[counts.argmax()]  # padding is the rarer value
        elif array.dtype.kind != "c" and (np.diff(widened(array), axis=axis) >= 0).all():
            goes_on = not is_inexact(array) and is_positions(path.name)
            added = goes_on * (1 + steps[: len(new)]).reshape(-1, *[1] * (array.ndim - 1))
            new[...] = array.take(-1, axis) + added
        return longer

    def _unpadded(self, mask: KeyPath) -> Arrays:
        is_real = (self.arrays[mask] != 0) == self.masks[mask]
        if is_real.all():
            return {}
        arrays = self._marked(mask, np.ones_like(is_real))
        if (path := self._data_of(mask)) is not None:
            arrays[path] = data = self.arrays[path].copy()
            for row, real in zip(data, is_real, strict=True):
                row[~real] = row[np.resize(np.flatnonzero(real), (~real).sum())]
        return arrays

    def _marked(self, mask: KeyPath, is_real: Array) -> Arrays:
        """The mask, and any positions that go with it."""
        arrays = {mask: (is_real == self.masks[mask]).astype(self.arrays[mask].dtype)}
        if positions := self._nearest(mask, are_positions=True):
            arrays[positions] = (is_real.cumsum(1) - 1).clip(0).astype(self.arrays[positions].dtype)
        return arrays

    def _data_of(self, mask: KeyPath) -> KeyPath | None:
        return self._nearest(mask, are_positions=False)

    def _nearest(self, mask: KeyPath, *, are_positions: bool) -> KeyPath | None:
        """Of the arguments that have the mask's shape, the one whose name begins most like the mask's."""
        fitting = [
            path
            for path, array in self.arrays.items()
            if array.shape[: 3 if are_positions else 2] == self.arrays[mask].shape
            and (path == self._data or not is_mask(array))
            and (path != self._data and is_positions(path.name)) == are_positions
        ]
        return max(
            fitting,
            key=lambda path: _shared_start(path.name, mask.name),
            default=None,
        )


def is_mask(array: Array) -> bool:
    """Whether it holds only 0 and 1, or only 0 and scores that hide."""
    values = widened(array)
    if values.dtype.kind == "c":
        return False
    return bool(np.isin(values, (0, 1)).all() or ((values == 0) | (values <= _MASKED)).all())


def _shared_start(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def _is_banded(mask: Array, axes: tuple[int, ...]) -> bool:
    """Whether it depends only on the distance between two positions, as a causal mask does."""
    square = np.moveaxis(mask, axes, (-2, -1))
    return bool((square[..., 1:, 1:] == square[..., :-1, :-1]).all())


def _scaled(array: Array, rng: np.random.Generator) -> Array:
    """Shrinks each row by a factor of its own. Whole numbers may be codes, and stay as they are."""
    values = widened(array)
    if (values == values.round()).all():
        return array
    factors = 1 - rng.random(len(array)) / 2
    return np.asarray(values * factors.reshape(-1, *[1] * (array.ndim - 1)), array.dtype)
