"""Saves a call's arguments to an `.npz` file without pickle, and loads those or NumPy's own files."""

import json
import os
import zipfile
import zlib
from collections import namedtuple
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parity._core.arrays import BFLOAT16, Array, is_array, to_numpy
from parity._core.inputs import Constant
from parity._core.pytrees import MAX_DEPTH
from twinspec.files import replace_atomically

FORMAT_VERSION = 1
MAX_BYTES = 8 << 30
MAX_ARRAYS = 100_000
_LAYOUT = "__gradtwin__"


def save_inputs(path: str | os.PathLike[str], *args: Any) -> None:
    """Save the arguments of a call to an `.npz` file, without pickle.

    `load_inputs` and `gradtwin compare --inputs` read the file.

    Args:
        path: The file to write. No suffix is added, and an existing file is replaced.
        *args: NumPy, torch or JAX arrays, strings, real numbers, None and `Constant`s. They may be
            nested in tuples, named tuples, lists and dicts.

    Raises:
        TypeError: If a value of any other type is given.
        ValueError: If the arguments are nested more than 100 deep.

    Examples:
        >>> import numpy as np
        >>> from parity import load_inputs, save_inputs
        >>> save_inputs("inputs.npz", np.ones(2), {"axis": -1})
        >>> load_inputs("inputs.npz")
        (array([1., 1.]), {'axis': -1})
    """
    arrays: dict[str, Any] = {}

    def describe(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"the arguments are nested more than {MAX_DEPTH} deep")
        if is_array(value):
            array, name = to_numpy(value), f"arr_{len(arrays)}"
            is_bfloat16 = array.dtype == BFLOAT16  # NumPy's file format has no such dtype
            arrays[name] = array.astype(np.float32) if is_bfloat16 else array
            return ["bfloat16" if is_bfloat16 else "array", name]
        if isinstance(value, Constant):
            return ["constant", describe(value.value, depth + 1)]
        if isinstance(value, Mapping) or hasattr(value, "_asdict"):
            kind, items = (
                ("dict", value) if isinstance(value, Mapping) else ("namedtuple", value._asdict())
            )
            return [kind, [[describe(part, depth + 1) for part in item] for item in items.items()]]
        if isinstance(value, tuple | list):
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, [describe(child, depth + 1) for child in value]]
        if isinstance(value, str | int | float | None):
            return ["value", value]
        raise TypeError(
            f"a {type(value).__name__} cannot be saved without pickle; use a dict of arrays"
        )

    layout = json.dumps({"format_version": FORMAT_VERSION, "args": describe(args, 0)})
    with replace_atomically(Path(path)) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays, **{_LAYOUT: np.array(layout)})


def load_inputs(path: str | os.PathLike[str], names: Sequence[str] = ()) -> tuple[Any, ...]:
    """Load arguments from a file written by `save_inputs`, `numpy.savez` or `numpy.save`.

    Pickled data is never loaded.

    Args:
        path: The file to read.
        names: The function's parameter names, in order. If every array in a `numpy.savez` file has
            one of these names, the arrays are returned in this order. Otherwise they are returned
            in the order in which they were saved.

    Returns:
        A tuple of the arguments, in which every array is a NumPy array.

    Raises:
        ValueError: If the file is damaged, needs pickle, skips one of `names`, or holds more than
            8 GiB or 100,000 arrays.

    Examples:
        >>> import numpy as np
        >>> from parity import load_inputs
        >>> np.savez("inputs.npz", w=np.ones(2), x=np.zeros(2))
        >>> load_inputs("inputs.npz", names=["x", "w"])
        (array([0., 0.]), array([1., 1.]))
    """
    arrays = _read_arrays(Path(path))
    if _LAYOUT not in arrays:
        for name, array in arrays.items():
            if array.dtype.kind not in "biufc":
                raise ValueError(f"{path}: {name} has dtype {array.dtype}; arrays must be numeric")
        order = names[: len(arrays)] if set(arrays) <= set(names) else list(arrays)
        if skipped := [name for name in order if name not in arrays]:
            raise ValueError(f"{path} has no {skipped[0]!r}; arguments cannot be skipped")
        return tuple(arrays[name] for name in order)

    def build(description: Any) -> Any:
        kind, content = description
        if kind in ("dict", "namedtuple"):
            items = {build(key): build(value) for key, value in content}
            return items if kind == "dict" else namedtuple("Record", items)(**items)
        builders: dict[str, Any] = {
            "array": lambda: arrays[content],
            "bfloat16": lambda: arrays[content].astype(BFLOAT16),
            "constant": lambda: Constant(build(content)),
            "list": lambda: list(map(build, content)),
            "tuple": lambda: tuple(map(build, content)),
            "value": lambda: content,
        }
        return builders[kind]()

    try:
        layout = json.loads(arrays[_LAYOUT].item())
        if (version := layout["format_version"]) == FORMAT_VERSION:
            return tuple(build(layout["args"]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged: its {_LAYOUT} entry cannot be read ({error!r})"
        ) from None
    raise ValueError(f"{path} has format version {version}; this gradtwin reads {FORMAT_VERSION}")


def _read_arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        magic = file.read(6)
    try:
        if magic == np.lib.format.MAGIC_PREFIX:
            _check_size(path.stat().st_size, 1)
            return {path.stem: np.load(path)}
        if not magic.startswith(b"PK"):
            raise ValueError("it is not an .npz or .npy file; write it with numpy.savez")
        with np.load(path) as archive:
            entries = archive.zip.infolist()
            _check_size(sum(entry.file_size for entry in entries), len(entries))
            if not entries or not all(entry.filename.endswith(".npy") for entry in entries):
                raise ValueError("it does not hold NumPy arrays; write it with numpy.savez")
            return dict(archive)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(error)
        if "allow_pickle" in reason:
            reason = "it holds Python objects, which need pickle; save plain numeric arrays"
        raise ValueError(f"{path} cannot be read: {reason}") from None


def _check_size(size: int, arrays: int) -> None:
    if size > MAX_BYTES or arrays > MAX_ARRAYS:
        raise ValueError(f"it exceeds the limit of {MAX_BYTES >> 30} GiB or {MAX_ARRAYS} arrays")
