"""The name and layout in Flax of each weight of a built-in torch layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from parity._models.model import Model
from parity._models.names import NameIndex, join, parent_name
from parity._pairing.arrangement import Arrangement, in_order
from parity._pairing.links import Part

_FLAX_LEAVES = {
    "weight": ("kernel", "scale", "embedding"),
    "running_mean": ("mean",),
    "running_var": ("var",),
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class _Piece(NamedTuple):
    rows: Part | None
    flax_names: list[str]
    is_matrix: bool = False


def flax_counterparts(
    torch: Model,
    flax: Model,
    index: NameIndex,
    name: str,
    rename: Callable[[str], str],
    is_checked: bool,
) -> list[tuple[Part | None, str, Arrangement]]:
    """Return `(rows, name, arrangement)` for each Flax array that holds rows of the tensor `name`.

    With `is_checked`, a layout may be a guess, since running the models will confirm or correct it.
    """
    module, tensor = torch.layers[""], torch.arrays[torch.aliases[name]]
    found = []
    for piece in _pieces(module, name, tensor, rename):
        if flax_name := next(filter(None, map(index.find, piece.flax_names)), None):
            layer, flax_layer = (
                module.get_submodule(parent_name(name)),
                flax.layers.get(parent_name(flax_name)),
            )
            shape = piece.rows.shape_in(tensor.shape) if piece.rows else tuple(tensor.shape)
            shapes = shape, tuple(flax.arrays[flax_name].shape)
            found.append(
                (
                    piece.rows,
                    flax_name,
                    _arrange(layer, piece, flax_name, flax_layer, *shapes, is_checked),
                )
            )
    return found


def _pieces(
    module: nn.Module, name: str, tensor: Tensor, rename: Callable[[str], str]
) -> list[_Piece]:
    path, _, leaf = name.rpartition(".")
    renamed = rename(name)
    flax_path, _, flax_leaf = renamed.rpartition(".")
    layer = module.get_submodule(path)
    if isinstance(layer, nn.MultiheadAttention) and "proj" in leaf:
        kind = "kernel" if leaf.endswith("weight") else "bias"
        size = layer.embed_dim
        roles = ("query", "key", "value")
        if leaf.startswith("in_proj"):
            parts: dict[str, Part | None]
            parts = {role: Part(0, i * size, (i + 1) * size) for i, role in enumerate(roles)}
        else:
            parts = {role: None for role in roles if role[0] == leaf[0]}
        return [
            _Piece(rows, [join(flax_path, role, kind)], tensor.ndim == 2)
            for role, rows in parts.items()
        ]
    paths = [flax_path]
    if path.endswith("out_proj") and isinstance(
        module.get_submodule(parent_name(path)), nn.MultiheadAttention
    ):
        paths.append(join(parent_name(flax_path), "out"))
    leaves = (flax_leaf, *_FLAX_LEAVES.get(flax_leaf, ()))
    is_matrix = isinstance(layer, nn.Linear) and leaf == "weight"
    return [_Piece(None, [join(path, leaf) for path in paths for leaf in leaves], is_matrix)]


def _arrange(
    layer: nn.Module,
    piece: _Piece,
    flax_name: str,
    flax_layer: Any,
    torch_shape: tuple[int, ...],
    flax_shape: tuple[int, ...],
    is_checked: bool,
) -> Arrangement:
    def ordered(*axes: int, flipped: bool = False) -> Arrangement:
        return Arrangement(torch_shape, axes, flax_shape, flipped)

    unchanged = ordered(*in_order(len(torch_shape)))
    # A parameter that the port still calls "weight", in torch's shape, is in torch's layout.
    if len(torch_shape) < 2 or (torch_shape == flax_shape and flax_name.endswith("weight")):
        return unchanged
    spatial = range(2, len(torch_shape))
    if piece.is_matrix:
        return unchanged if flax_name.endswith("embedding") else ordered(1, 0)
    if isinstance(layer, _CONVOLUTIONS):
        return ordered(*spatial, 1, 0)
    if isinstance(layer, _TRANSPOSED):
        like_torch = getattr(flax_layer, "transpose_kernel", None)
        if like_torch is None and torch_shape[0] == torch_shape[1] and not is_checked:
            raise ValueError(
                f"{flax_name} has as many channels in as out, so its layout depends on "
                "transpose_kernel; pass example inputs so that the layer can be seen"
            )
        if like_torch or (like_torch is None and flax_shape[-1] == torch_shape[0]):
            return ordered(*spatial, 1, 0)
        return ordered(*spatial, 0, 1, flipped=True)
    return unchanged
