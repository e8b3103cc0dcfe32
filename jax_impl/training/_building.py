"""Making a model's weights: straight into their shards, or from saved ones."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_impl.training._base import VisionLanguageModel
from jax_impl.training._parallel import dotted, shardings
from twinspec.training import LoadedKeys, compare_keys, without_extra_state

ModelT = TypeVar("ModelT", bound=VisionLanguageModel)


def build(make: Callable[[], ModelT], mesh: Mesh) -> ModelT:
    """As `parallelize(make(), mesh)`, without any device holding the whole model.

    The precision is `make`'s own `param_dtype`, since JAX has no default to change.
    """
    outline = nnx.eval_shape(make)
    state = jax.jit(lambda: nnx.state(make()), out_shardings=shardings(outline, mesh))()
    model: ModelT = nnx.merge(nnx.graphdef(outline), state)
    return model


def load_weights(model: nnx.Module, weights: Mapping[str, Any]) -> LoadedKeys:
    """Load the dotted names that both have, and list the rest. A sharded model takes whole arrays.

    Keys that end in `_extra_state` are ignored. A wrong shape raises before anything is loaded. For
    a torch model's weights, use `parity.copy_weights`.
    """
    variables = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    ours: dict[str, Any] = {dotted(path): variable for path, variable in variables}
    given = without_extra_state(weights)
    keys = compare_keys(*({name: x.shape for name, x in side.items()} for side in (ours, given)))
    for name in (name for name in ours if name in given):
        old = ours[name][...]
        ours[name].set_value(
            jax.device_put(np.asarray(given[name]).astype(old.dtype), old.sharding)
        )
    return keys
