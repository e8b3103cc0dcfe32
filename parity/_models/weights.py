"""Pairs each torch weight with its Flax counterpart."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from parity._models.arrangement import Arrangement, in_order
from parity._models.flax_models import FlaxModel
from parity._models.names import NameIndex, join, owner

_FLAX_LEAVES = {
    "weight": ("kernel", "scale", "embedding"),
    "running_mean": ("mean",),
    "running_var": ("var",),
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MOST_LISTED = 30


class Link(NamedTuple):
    """A Flax array, and the rows of a torch tensor that it holds."""

    torch_name: str  # of a tied tensor, its first name
    rows: Any
    flax_name: str
    arrangement: Arrangement


class _Piece(NamedTuple):
    rows: Any
    flax_names: list[str]
    is_matrix: bool = False


def link_weights(module: nn.Module, flax: FlaxModel, rename: Callable[[str], str]) -> list[Link]:
    """A link for every parameter and running statistic, and for any buffer that Flax holds too."""
    index = NameIndex(flax.arrays)
    first_names: dict[int, str] = {}
    links: dict[str, Link] = {}
    problems: dict[str, list[str]] = {}
    for name, tensor in _named_tensors(module):
        torch_name = first_names.setdefault(id(tensor), name)
        layer = module.get_submodule(owner(name))
        for piece in _pieces(module, name, tensor, rename):
            flax_name = next(filter(None, map(index.find, piece.flax_names)), None)
            if flax_name is None:
                continue
            shapes = tuple(tensor[piece.rows].shape), flax.arrays[flax_name].shape
            flax_layer = flax.layers.get(owner(flax_name))
            arrangement = _arrange(layer, piece, flax_name, flax_layer, *shapes)
            link = Link(torch_name, piece.rows, flax_name, arrangement)
            if not arrangement.fits:
                clash = f"{name} {list(shapes[0])} and {flax_name} {list(shapes[1])}"
                problems.setdefault("shapes that do not fit", []).append(clash)
            if links.setdefault(flax_name, link).torch_name != torch_name:
                clash = f"{links[flax_name].torch_name} and {name} both to {flax_name}"
                problems.setdefault("names that collide", []).append(clash)

    covered: dict[str, int] = {}
    for link in links.values():
        covered[link.torch_name] = (
            covered.get(link.torch_name, 0) + flax.arrays[link.flax_name].size
        )
    required = dict(module.named_parameters()) | running_statistics(module)
    if "shapes that do not fit" in problems:
        required = {name: tensor for name, tensor in required.items() if name not in covered}
    problems["left over in torch"] = [
        n for n, t in required.items() if covered.get(n, 0) < t.numel()
    ]
    problems["left over in Flax"] = [name for name in flax.weight_names if name not in links]
    if listed := [f"{what}: {_some(names)}" for what, names in problems.items() if names]:
        raise ValueError(
            f"the modules' weights do not pair up; {'; '.join(listed)}. "
            "If both have the weight, map torch's name to Flax's with rename, as in "
            "{'fc1': 'Dense_0'}; if not, compare the layers' sizes and options, such as use_bias"
        )
    return list(links.values())


def running_statistics(module: nn.Module) -> dict[str, Tensor]:
    buffers = module.named_buffers()
    return {
        name: tensor for name, tensor in buffers if name.endswith(("running_mean", "running_var"))
    }


def torch_names(module: nn.Module) -> list[str]:
    return [name for name, _ in _named_tensors(module)] + [
        name for name, _ in module.named_modules()
    ]


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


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
            parts = {role: slice(i * size, (i + 1) * size) for i, role in enumerate(roles)}
        else:
            parts = {role: slice(None) for role in roles if role[0] == leaf[0]}
        return [
            _Piece(rows, [join(flax_path, role, kind)], tensor.ndim == 2)
            for role, rows in parts.items()
        ]
    paths = [flax_path]
    if path.endswith("out_proj") and isinstance(
        module.get_submodule(owner(path)), nn.MultiheadAttention
    ):
        paths.append(join(owner(flax_path), "out"))
    leaves = (flax_leaf, *_FLAX_LEAVES.get(flax_leaf, ()))
    is_matrix = isinstance(layer, nn.Linear) and leaf == "weight"
    return [_Piece(..., [join(path, leaf) for path in paths for leaf in leaves], is_matrix)]


def _arrange(
    layer: nn.Module,
    piece: _Piece,
    flax_name: str,
    flax_layer: Any,
    torch_shape: tuple[int, ...],
    flax_shape: tuple[int, ...],
) -> Arrangement:
    def ordered(*axes: int, flipped: int = 0) -> Arrangement:
        return Arrangement(torch_shape, axes, flax_shape, flipped)

    as_it_is = ordered(*in_order(len(torch_shape)))
    # A parameter that the port still calls "weight", in torch's shape, is in torch's layout.
    if len(torch_shape) < 2 or (torch_shape == flax_shape and flax_name.endswith("weight")):
        return as_it_is
    spatial = range(2, len(torch_shape))
    if piece.is_matrix:
        return as_it_is if flax_name.endswith("embedding") else ordered(1, 0)
    if isinstance(layer, _CONVOLUTIONS):
        return ordered(*spatial, 1, 0)
    if isinstance(layer, _TRANSPOSED):
        like_torch = getattr(flax_layer, "transpose_kernel", None)
        if like_torch is None and torch_shape[0] == torch_shape[1]:
            raise ValueError(
                f"{flax_name} has as many channels in as out, so its layout depends on "
                "transpose_kernel; pass example inputs so that the layer can be seen"
            )
        if like_torch or (like_torch is None and flax_shape[-1] == torch_shape[0]):
            return ordered(*spatial, 1, 0)
        return ordered(*spatial, 0, 1, flipped=len(spatial))
    return as_it_is


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
