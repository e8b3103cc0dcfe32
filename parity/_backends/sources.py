"""Distinguishes a model's own source lines from those of the frameworks and the harness."""

import functools
import os
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from parity._core.program import Frame, Source

_FRAMEWORKS = ("torch", "jax", "jaxlib", "flax", "equinox", "haiku", "optax", "numpy", "einops")
_WRAPPERS = ("jaxtyping", "beartype", "typeguard", "opt_einsum", "chex")
_LAYER_METHODS = ("forward", "__call__")
_ACTIVATIONS = os.path.join("jax", "_src", "nn", "functions.py")  # noqa: PTH118
HARNESS = f"{Path(__file__).parents[1]}{os.sep}_"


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
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_standard or file.startswith((HARNESS, "<frozen", *_folders())))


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
def _folders() -> tuple[str, ...]:
    found = filter(None, map(find_spec, (*_FRAMEWORKS, *_WRAPPERS)))
    return tuple(
        folder + os.sep for spec in found for folder in spec.submodule_search_locations or ()
    )
