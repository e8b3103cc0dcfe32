"""Plans an optimizer's groups from the parameters' names and shapes."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from twinspec.optim._labels import Label, label_parameters
from twinspec.optim._patterns import (
    compile_pattern,
    literal_of,
    natural_key,
    prefixes,
    suggestion,
    warn_of_unused_choices,
)
from twinspec.optim._rules import GroupRules


@dataclass(frozen=True, kw_only=True)
class Group:
    """A group of parameters that share a learning rate and a weight decay.

    An optimizer's `plan` holds its groups, with the `shared` ones first and then those of each slab.

    Attributes:
        name: `slab/role`. If a key of `lr_scales` or `warmup` matches only part of a group, that part
            becomes the group `slab/role@key`.
        slab: The slab's name, such as `slab3` or `encoder.slab3`, or `shared` outside any slab.
        decays: Whether it gets weight decay.
        lr_scale: The factor on the base learning rate.
        warmup: The number of linear warm-up steps, or 0 for none.
        param_names: The dotted names of its parameters.
        thaw_steps: For each parameter, the number of steps for which it is frozen.
        elements: The total number of elements of its parameters.

    Examples:
        >>> import torch
        >>> from torch_impl.optim import SlabAdamW
        >>> model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(4, 2)])})
        >>> group = SlabAdamW(model, freeze={"bias": 50}).plan[0]
        >>> group.name, group.param_names, group.decays, group.thaw_steps
        ('slab0/bias', ('layers.0.bias',), False, (50,))
    """

    name: str
    slab: str
    decays: bool
    lr_scale: float
    warmup: int
    param_names: tuple[str, ...]
    thaw_steps: tuple[int, ...]
    elements: int

    @property
    def role(self) -> str:
        """The role's name, such as `attn`."""
        return self.name.removeprefix(f"{self.slab}/").partition("@")[0]


def plan_groups(
    shapes: Mapping[str, Sequence[int]],
    rules: GroupRules,
    *,
    lr_scales: Mapping[str, float] | None = None,
    warmup: Mapping[str, int] | None = None,
    freeze: Mapping[str, int | None] | None = None,
    frozen: Collection[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> tuple[Group, ...]:
    """Returns the groups, in their fixed order.

    Args:
        shapes: The shapes of all parameters, including frozen ones, so that freezing changes no group's name.
        frozen: Parameters that are left out unless `freeze` gives them a step to start at.
        aliases: A tied parameter's other names, which keys and patterns match as well.
    """
    if not isinstance(rules, GroupRules):
        raise TypeError(
            f"rules is a {type(rules).__name__}; pass GroupRules, or GroupRules.from_toml(path)"
        )
    if not shapes:
        raise ValueError("the model has no parameters")
    scales = _checked_table("lr_scales", lr_scales, Real)
    warmups = _checked_table("warmup", warmup, Integral)
    labels = label_parameters({name: len(shape) for name, shape in shapes.items()}, rules)
    all_names = {name: (name, *(aliases or {}).get(name, ())) for name in shapes}
    keys = {name: _keys(labels[name], all_names[name]) for name in shapes}
    known = set().union(*keys.values())
    for argument, table in (("lr_scales", scales), ("warmup", warmups)):
        patterns = sorted(table.keys() - known)
        for pattern, matched in _matches(argument, patterns, all_names, known).items():
            for name in matched:
                keys[name].add(pattern)
    thaw = _thaw_steps(_checked_table("freeze", freeze, Integral | None), all_names, frozen)

    members: dict[Label, list[str]] = {}
    for name in sorted(thaw, key=natural_key):
        members.setdefault(labels[name], []).append(name)
    if not members:
        raise ValueError("every parameter is frozen, so there is nothing to optimize")
    groups, given_keys = [], scales.keys() | warmups.keys()
    for label, names in sorted(members.items()):
        given = {name: keys[name] & given_keys for name in names}
        common = set.intersection(*given.values())
        parts: dict[str, list[str]] = {}
        for name in names:
            suffix = "".join(f"@{key}" for key in sorted(given[name] - common))
            parts.setdefault(suffix, []).append(name)
        for suffix, part in sorted(parts.items(), key=lambda item: natural_key(item[0])):
            matched = sorted(given[part[0]])
            group = Group(
                name=f"{label.slab}/{label.role}{suffix}",
                slab=label.slab,
                decays=label.decays,
                lr_scale=float(math.prod(scales.get(key, 1) for key in matched)),
                warmup=int(max((warmups.get(key, 0) for key in matched), default=0)),
                param_names=tuple(part),
                thaw_steps=tuple(thaw[name] for name in part),
                elements=sum(math.prod(shapes[name]) for name in part),
            )
            groups.append(group)
    return tuple(groups)


def _checked_table(argument: str, table: Mapping[str, Any] | None, kind: Any) -> Mapping[str, Any]:
    if not isinstance(table, Mapping | None):
        raise TypeError(f"{argument} is a {type(table).__name__}; pass a dict")
    for key, value in (table or {}).items():
        if (
            not isinstance(key, str)
            or not isinstance(value, kind)
            or not 0 <= (value or 0) < math.inf
        ):
            what = "a finite number" if kind is Real else "a whole number of steps"
            raise ValueError(
                f"{argument} has {key!r}: {value!r}; it maps a name to {what}, 0 or more"
            )
    return table or {}


def _keys(label: Label, all_names: Sequence[str]) -> set[str]:
    own = {label.role, label.slab, label.stack, f"{label.slab}/{label.role}"} - {""}
    return own.union(*map(prefixes, all_names))


def _thaw_steps(
    freeze: Mapping[str, int | None],
    all_names: Mapping[str, Sequence[str]],
    frozen: Collection[str],
) -> dict[str, int]:
    """For each parameter that is ever trained, the number of steps before it is."""
    freeze_ends: dict[str, list[float]] = {name: [] for name in all_names}
    for pattern, matched in _matches("freeze", freeze, all_names).items():
        for name in matched:
            freeze_ends[name].append(math.inf if (step := freeze[pattern]) is None else step)
    steps = {
        name: max(ends, default=math.inf if name in frozen else 0)
        for name, ends in freeze_ends.items()
    }
    return {name: int(step) for name, step in steps.items() if step < math.inf}


def _matches(
    argument: str,
    patterns: Collection[str],
    all_names: Mapping[str, Sequence[str]],
    other_keys: Collection[str] = (),
) -> dict[str, list[str]]:
    """The parameters that each pattern matches. `other_keys` would have been valid in its place."""
    found, flat_names = {}, list(itertools.chain(*all_names.values()))
    by_segments = _index_by_segments(all_names) if patterns else {}
    for pattern in patterns:
        search, literal = compile_pattern(pattern).search, literal_of(pattern)
        candidates = all_names if literal is None else by_segments.get(literal, ())
        found[pattern] = [name for name in candidates if any(map(search, all_names[name]))]
        if not found[pattern]:
            parts = (part for name in all_names for part in (*prefixes(name), *name.split(".")))
            kinds = "is no role, slab, stack or group, and " if other_keys else ""
            raise ValueError(
                f"{argument} has the key {pattern!r}, which {kinds}matches no parameter"
                + suggestion(pattern, (*parts, *other_keys))
            )
        warn_of_unused_choices(pattern, flat_names)
    return found


def _index_by_segments(all_names: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    """Indexes the parameters by each run of segments, so that many plain names take linear time."""
    index: dict[str, set[str]] = {}
    for name, known_as in all_names.items():
        for segments in (alias.split(".") for alias in known_as):
            for start, stop in itertools.combinations(range(len(segments) + 1), 2):
                index.setdefault(".".join(segments[start:stop]), set()).add(name)
    return index
