"""Describes links as `WeightSource` records and as NumPy code."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from parity._models.model import Model
from parity._pairing.links import Assembly, Elements, Link, PairedBy, assemblies
from parity._report import WeightSource

_MAX_LINES = 12
_WEAKEST_FIRST: tuple[PairedBy, ...] = ("order", "execution", "converter", "name")


def weight_map(
    right: Model,
    links: Sequence[Link],
    computed: Mapping[str, Collection[str]],
    *,
    is_reversed: bool,
) -> dict[str, WeightSource]:
    """Return the source of each of the port's arrays. With `is_reversed`, the left model is the port."""
    records = {
        name: WeightSource(sources=tuple(sorted(sources)), paired_by="converter")
        for name, sources in computed.items()
    }
    if not is_reversed:
        for name, assembly in assemblies(links, right.arrays).items():
            sources = [source for link in assembly.links for source in link.sources]
            records[name] = _record(assembly.links, sources, _code(assembly))
        return records
    by_source = defaultdict(list)
    for link in links:
        mirrored = link._replace(part=link.region, region=link.part, addend=None)  # type: ignore[arg-type]
        by_source[link.left_name].append(mirrored)
    return records | {
        name: _record(group, [k.right_name for k in group], "") for name, group in by_source.items()
    }


def partial_converter(port: Model, names: Sequence[str], sources: Sequence[str]) -> str:
    """Return the source of a converter for just these arrays, for the user to complete."""
    lines = [f"        {n!r}: ...,  # {list(port.arrays[n].shape)}" for n in names[:_MAX_LINES]]
    if (more := len(names) - _MAX_LINES) > 0:
        lines.append(f"        # and {more} more")
    comment = [f"    # Likely from state[{name!r}]" for name in sources[:_MAX_LINES]]
    return "\n".join(["def convert(state):", *comment, "    return {", *lines, "    }"])


def _record(links: list[Link], sources: list[str], code: str) -> WeightSource:
    methods = {link.paired_by for link in links}
    return WeightSource(
        sources=tuple(dict.fromkeys(sources)),
        transposed=any(link.arrangement.is_transposed or link.is_searched for link in links),
        split=any(link.part and not isinstance(link.part, Elements) for link in links),
        stacked=len(links) > 1,
        summed=any(link.addend for link in links),
        paired_by=next(method for method in _WEAKEST_FIRST if method in methods),
        code=code,
    )


def _code(assembly: Assembly) -> str:
    """Return a NumPy expression for the array, or "" if it has no short one."""
    links, shape = assembly.links, assembly.shape
    if not assembly.is_complete or any(isinstance(link.part, Elements) for link in links):
        return ""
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
    assert not isinstance(link.part, Elements)
    if link.addend:
        name, rows = link.addend
        is_whole = rows >= (link.part.stop if link.part else link.size)
        other = f"state[{name!r}]" + ("" if is_whole else f" * (np.arange({link.size}) < {rows})")
        code = f"({code} + {other})"
    if link.part:
        axis, start, stop, groups, row = link.part
        code += "" if row is None else f"[{row}]"
        span = f"[{':, ' * (axis + (groups > 1))}{start}:{stop}]"
        left = arrangement.left_shape
        grouped = (
            f".reshape{(*left[:axis], groups, -1, *left[axis + 1 :])}{span}.reshape{_tuple(left)}"
        )
        code += grouped if groups > 1 else span
    if regrouping := arrangement.regrouping:
        left = arrangement.left_shape
        split = -1, *regrouping.sizes, regrouping.width * math.prod(left[regrouping.axis + 1 :])
        code += f".reshape{split}.swapaxes(1, 2).reshape{_tuple(left)}"
    if arrangement.flipped:
        code += f"[:, :{', ::-1' * (len(arrangement.axes) - 2)}]"
    if arrangement.is_transposed:
        code += ".T" if arrangement.axes == (1, 0) else f".transpose{arrangement.axes}"
    current = arrangement.reordered_shape if arrangement.is_transposed else arrangement.left_shape
    return code if current == shape or math.prod(shape) == 0 else f"{code}.reshape{_tuple(shape)}"


def _tuple(shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, shape)) or '()'})"
