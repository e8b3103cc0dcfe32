"""Builds a model directly into its shards, and loads weights into it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_impl.training._base import VisionLanguageModel
from jax_impl.training._parallel import dotted_name, shardings
from twinspec.training import LoadedKeys, compare_keys, without_extra_state

ModelT = TypeVar("ModelT", bound=VisionLanguageModel)


def build(make: Callable[[], ModelT], mesh: Mesh) -> ModelT:
    """Build a model as `parallelize(make(), mesh)` does, but initialise it already sharded.

    Args:
        make: Constructs a `VisionLanguageModel`. It is traced, so it must make its own `nnx.Rngs`.
            Its `param_dtype` sets the precision.
        mesh: The mesh from `Parallelism`.

    Returns:
        The sharded model.

    Examples:
        >>> import jax
        >>> from flax import nnx
        >>> from jax_impl.training import Parallelism, VisionLanguageModel, build
        >>> def make():
        ...     parts = nnx.identity, nnx.Linear(2, 4, rngs=nnx.Rngs(0)), nnx.identity
        ...     return VisionLanguageModel(*parts, frame_shape=(1, 2, 2))
        >>> mesh = Parallelism().build_mesh(jax.devices()[:1])
        >>> build(make, mesh).projector.kernel[...].sharding.mesh == mesh
        True
    """
    abstract = nnx.eval_shape(make)
    state = jax.jit(lambda: nnx.state(make()), out_shardings=shardings(abstract, mesh))()
    model: ModelT = nnx.merge(nnx.graphdef(abstract), state)
    return model


def load_weights(model: nnx.Module, weights: Mapping[str, Any]) -> LoadedKeys:
    """Load the weights whose names the model has, in place, and list the names that differ.

    Keys that end in `_extra_state` are ignored. To load a PyTorch model's weights, use
    `parity.copy_weights`.

    Args:
        model: The model, which may be sharded.
        weights: Unsharded arrays by dotted name. Each takes its variable's dtype and sharding.

    Returns:
        The model's names that are `missing` from the weights, and the `unexpected` ones.

    Raises:
        ValueError: If a shape differs. Nothing is loaded then.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from jax_impl.training import load_weights
        >>> layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> load_weights(layer, {"kernel": np.eye(2), "scale": np.ones(2)})
        LoadedKeys(missing=['bias'], unexpected=['scale'])
    """
    variables = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    current: dict[str, Any] = {dotted_name(path): variable for path, variable in variables}
    given = without_extra_state(weights)
    keys = compare_keys(*({name: x.shape for name, x in side.items()} for side in (current, given)))
    for name, variable in current.items():
        if name in given:
            variable.set_value(shard_like(variable[...], given[name]))
    return keys


def shard_like(target: jax.Array, value: Any) -> Any:
    return jax.device_put(np.asarray(value).astype(target.dtype), target.sharding)
