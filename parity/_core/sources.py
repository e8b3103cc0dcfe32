"""Distinguishes a model's own source lines from those of the frameworks and the harness."""

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, FunctionType, ModuleType

from parity._core.program import Frame, Source
from parity._core.rounding import short_path

_FRAMEWORKS = ("torch", "jax", "jaxlib", "flax", "equinox", "haiku", "optax", "numpy")
_LAYER_METHODS = ("forward", "__call__")
_ACTIVATIONS = os.path.join("jax", "_src", "nn", "functions.py")  # noqa: PTH118
HARNESS = f"{Path(__file__).parents[1]}{os.sep}_"


def user_frame() -> FrameType | None:
    """The innermost running frame of the code under test, outside torch, Triton and the harness."""
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_evaluate" and file.startswith(HARNESS):
            return None
        if not file.startswith(_runtimes()):
            return frame
        frame = frame.f_back
    return None


def location() -> str:
    """The line of `user_frame`, as the end of a phrase."""
    frame = user_frame()
    return f" at {short_path(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@functools.cache
def _runtimes() -> tuple[str, ...]:
    return *_folders(("torch", "triton")), f"{HARNESS}backends", __file__, contextlib.__file__


def extend_source(source: Source, frames: Iterable[Frame]) -> Source:
    """Append `frames`, outermost first, to the calls in `source`."""
    stack, layer, function, scope = source
    for frame in frames:
        prefix, _, method = frame.function.rpartition(".")
        if is_user_code(frame.file):
            stack, function = (*stack, frame), ""
        elif frame.file.endswith(_ACTIVATIONS):
            function = function or method
        elif method in _LAYER_METHODS and _holds_layers(frame.file):
            layer, function = frame, prefix.rpartition(".")[2]
    return Source(stack, layer, function, scope)


@functools.cache
def is_user_code(file: str) -> bool:
    if file.startswith((HARNESS, "<frozen", *_folders((*_FRAMEWORKS, "triton")))):
        return False
    if "-packages" in file:
        return _imports_a_framework(file)
    return not file.startswith(sysconfig.get_path("stdlib"))


def _imports_a_framework(file: str) -> bool:
    """An installed model does. A library such as einops or beartype serves any, and imports none."""
    spaces = (vars(x) for x in list(sys.modules.values()) if isinstance(x, ModuleType))
    members = next((space.values() for space in spaces if space.get("__file__") == file), None)
    names = (
        x.__name__ if isinstance(x, ModuleType) else str(x.__module__)
        for x in members or ()
        if isinstance(x, ModuleType | FunctionType | type)
    )
    known = {*_FRAMEWORKS, "triton"} - {"numpy"}
    return members is None or any(name.partition(".")[0] in known for name in names)


@functools.cache
def _holds_layers(file: str) -> bool:
    path = Path(file)
    infrastructure = (
        "module.py",
        "transforms.py",
        "transform.py",
        "container.py",
        "combinators.py",
    )
    is_layers = "nn" in path.parts[-3:] or "linen" in path.parts[-2:] or "haiku" in path.parts[-3:]
    return is_layers and path.name not in infrastructure


@functools.cache
def _folders(libraries: tuple[str, ...]) -> tuple[str, ...]:
    found = filter(None, map(find_spec, libraries))
    return tuple(
        folder + os.sep for spec in found for folder in spec.submodule_search_locations or ()
    )
