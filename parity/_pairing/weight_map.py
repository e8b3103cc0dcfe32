"""Describes links as `WeightSource` records and as NumPy code."""

import math
from collections import defaultdict
from collections.abc import Sequence

from parity._models.model import Model
from parity._pairing.links import Assembly, Link, assemblies
from parity._report import WeightSource

_MAX_LINES = 12


def weight_map(
    right: Model, links: Sequence[Link], *, is_reversed: bool
) -> dict[str, WeightSource]:
    """Return the source of each of the port's arrays. With `is_reversed`, the left model is the port."""
    if not is_reversed:
        return {
            name: _record(
                assembly.links, [s for k in assembly.links for s in k.sources], _code(assembly)
            )
            for name, assembly in assemblies(links, right.arrays).items()
        }
    by_source = defaultdict(list)
    for link in links:
        mirrored = link._replace(part=link.region, region=link.part, addend=None)  # type: ignore[arg-type]
        by_source[link.left_name].append(mirrored)
    return {
        name: _record(group, [k.right_name for k in group], "") for name, group in by_source.items()
    }


def converter(left: Model, right: Model, links: Sequence[Link], first: Sequence[str]) -> str:
    """Return the source of a converter for the user to complete, with the arrays `first` on top."""
    known = assemblies(links, right.arrays)
    names = list(dict.fromkeys([*first, *right.parameters, *right.statistics]))
    lines = [
        f"        {name!r}: {(name in known and _code(known[name])) or '...'},"
        f"  # {list(right.arrays[name].shape)}"
        for name in names[:_MAX_LINES]
    ]
    if (more := len(names) - _MAX_LINES) > 0:
        lines.append(f"        # and {more} more, which keep their values if they are left out")
    return "\n".join(["def convert(state):", "    return {", *lines, "    }"])


def _record(links: list[Link], sources: list[str], code: str) -> WeightSource:
    methods = {link.paired_by for link in links}
    return WeightSource(
        sources=tuple(dict.fromkeys(sources)),
        transposed=any(link.arrangement.is_transposed or link.is_searched for link in links),
        split=any(link.part for link in links),
        stacked=len(links) > 1,
        summed=any(link.addend for link in links),
        paired_by="order"
        if "order" in methods
        else "execution"
        if "execution" in methods
        else "name",
        code=code,
    )


def _code(assembly: Assembly) -> str:
    """Return a NumPy expression for the array, or "" if its regions interleave."""
    links, shape = assembly.links, assembly.shape
    if links[0].region is None:
        return _piece(links[0], shape)
    regions = [link.region for link in links if link.region]
    if all(region.is_contiguous for region in regions):
        if len(links) == shape[0] and len({link.size for link in links}) == 1:
            return f"np.stack([{', '.join(_piece(link, shape[1:]) for link in links)}])"
        flat = ", ".join(_piece(link, (link.size,)) for link in links)
        return f"np.concatenate([{flat}]).reshape{_tuple(shape)}"
    # Side by side along the last axis, perhaps in each layer of a stack.
    if all(len(r.shape) == 2 and r.strides == (shape[-1], 1) for r in regions):
        layers = defaultdict(list)
        for link, region in zip(links, regions, strict=True):
            layers[region.offset // shape[-1]].append(_piece(link, region.shape))
        rows = ", ".join(f"[{', '.join(pieces)}]" for pieces in layers.values())
        if len({region.shape[0] for region in regions}) == 1:
            return f"np.block([{rows}])" + (f".reshape{shape}" if len(shape) > 2 else "")
    return ""


def _piece(link: Link, shape: tuple[int, ...]) -> str:
    code, arrangement = f"state[{link.left_name!r}]", link.arrangement
    if link.addend:
        name, rows = link.addend
        is_whole = rows >= (link.part.stop if link.part else link.size)
        other = f"state[{name!r}]" + ("" if is_whole else f" * (np.arange({link.size}) < {rows})")
        code = f"({code} + {other})"
    if link.part:
        axis, start, stop, groups = link.part
        span = f"[{':, ' * (axis + (groups > 1))}{start}:{stop}]"
        left = arrangement.left_shape
        grouped = (
            f".reshape{(*left[:axis], groups, -1, *left[axis + 1 :])}{span}.reshape{_tuple(left)}"
        )
        code += grouped if groups > 1 else span
    if arrangement.flipped:
        code += f"[:, :{', ::-1' * (len(arrangement.axes) - 2)}]"
    if arrangement.is_transposed:
        code += ".T" if arrangement.axes == (1, 0) else f".transpose{arrangement.axes}"
    current = arrangement.reordered_shape if arrangement.is_transposed else arrangement.left_shape
    return code if current == shape or math.prod(shape) == 0 else f"{code}.reshape{_tuple(shape)}"


def _tuple(shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, shape)) or '()'})"
