"""Pairs an original with its port, whichever of the two is in torch."""

from typing import Any

from parity._core.arrays import is_array, to_numpy
from parity._core.inputs import Constant
from parity._core.isolation import preserve_rng
from parity._core.pytrees import OUTPUT, KeyPath, map_leaves
from parity._models import Layout, framework_of, load_model
from parity._models.model import Call, Model
from parity._models.names import Rename
from parity._pairing.channels import can_run, has_channels, move_channels
from parity._pairing.pair import ModulePair, WeightOwner


def load_models(
    models: list[Any], torch_call: Call, jax_call: Call, train: bool, *, runs: bool = True
) -> list[Model]:
    return [
        load_model(
            model, torch_call if framework_of(model) == "torch" else jax_call, train, runs=runs
        )
        for model in models
    ]


def is_reversed(original: Model, port: Model) -> bool:
    return (original.framework, port.framework) == ("jax", "torch")


def pair_models(
    original: Model,
    port: Model,
    args: tuple[Any, ...],
    layout: Layout,
    rename: Rename,
    *,
    copies: bool,
) -> ModulePair:
    if not is_reversed(original, port):
        return ModulePair(original, port, args, layout, rename, "left" if copies else "both")

    def channels_first(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Constant):
            return Constant(map_leaves(channels_first, leaf.value, path))
        return move_channels(to_numpy(leaf), -1, 1) if is_array(leaf) else leaf

    moved = map_leaves(channels_first, args, OUTPUT)
    with preserve_rng():
        is_channels_last = layout == "channels_last" or (
            layout == "auto" and has_channels(port) and can_run(port, moved)
        )
    weight_owner: WeightOwner = "right" if copies else "both"
    return ModulePair(
        port, original, moved if is_channels_last else args, layout, rename, weight_owner
    )
