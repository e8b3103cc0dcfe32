"""Hashes batches, through an unambiguous encoding of their structure and values."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

MAX_DEPTH = 100


class RawArray(NamedTuple):
    """`data` is a buffer of the elements in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    data: Any

    @classmethod
    def of(cls, array: np.ndarray) -> "RawArray":
        native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        return cls(str(native.dtype), array.shape, native.reshape(-1).view(np.uint8))


def digest(batches: Iterable[Any], raw: Callable[[Any], RawArray | None]) -> str:
    """`raw` reads a framework's arrays, and gives None for anything else."""
    sha = hashlib.sha256()
    for batch in batches:
        for piece in _encode(batch, raw, 0):
            sha.update(piece)
    return sha.hexdigest()


def _encode(value: Any, raw: Callable[[Any], RawArray | None], depth: int) -> Iterator[Any]:
    if depth > MAX_DEPTH:
        raise ValueError(f"the batch is nested more than {MAX_DEPTH} deep, or holds itself")
    if isinstance(value, np.ma.MaskedArray):
        value = {"data": value.filled(), "mask": np.ma.getmaskarray(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSUT":
        value = value.tolist()  # the bytes would be addresses, or padded text
    array = (
        RawArray.of(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else raw(value)
    )
    if array is not None:
        yield f"array {array.dtype} {list(array.shape)};".encode()
        yield array.data
    elif isinstance(value, Mapping):
        yield f"dict {len(value)};".encode()
        keys = {b"".join(_encode(key, raw, depth + 1)): key for key in value}
        for encoded in sorted(keys):
            yield encoded
            yield from _encode(value[keys[encoded]], raw, depth + 1)
    elif isinstance(value, list | tuple):
        yield f"list {len(value)};".encode()
        for item in value:
            yield from _encode(item, raw, depth + 1)
    elif isinstance(value, str | bytes):
        data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        yield f"{'text' if isinstance(value, str) else 'bytes'} {len(data)};".encode()
        yield data
    elif value is None or isinstance(value, int | float | complex):
        yield f"scalar {value!r};".encode()
    else:
        raise TypeError(
            f"the batch holds a {type(value).__name__}; a fingerprint takes arrays, numbers, text "
            "and None, in lists, tuples and dictionaries"
        )
