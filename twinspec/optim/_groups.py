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
    """Parameters that share a rate and a decay.

    Attributes:
        name: `slab/role`, with `@prefix` added for the part of a group that a prefix cuts off.
        warmup: Steps over which the rate rises linearly; 0 for none.
        thaw_steps: For each parameter, how many steps it is held still for.
    """

    name: str
    slab: str
    decays: bool
    lr_scale: float
    warmup: int
    param_names: tuple[str, ...]
    thaw_steps: tuple[int, ...]
    elements: int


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
    """The groups, in their fixed order.

    Args:
        shapes: Of every parameter, frozen ones too, so that freezing changes no group's name.
        frozen: Parameters that stay out unless `freeze` thaws them.
        aliases: A tied parameter's other names, which keys and patterns match as well.
    """
    if not isinstance(rules, GroupRules):
        raise TypeError(
            f"rules is a {type(rules).__name__}; pass GroupRules, or GroupRules.from_toml(path)"
        )
    if not shapes:
        raise ValueError("the model has no parameters")
    scales = _amounts("lr_scales", lr_scales, Real)
    warmups = _amounts("warmup", warmup, Integral)
    labels = label_parameters({name: len(shape) for name, shape in shapes.items()}, rules)
    spellings = {name: (name, *(aliases or {}).get(name, ())) for name in shapes}
    keys = {name: _keys(labels[name], spellings[name]) for name in shapes}
    known = set().union(*keys.values())
    for argument, table in (("lr_scales", scales), ("warmup", warmups)):
        if unknown := table.keys() - known:
            key = min(unknown)
            raise ValueError(
                f"{argument} has the key {key!r}, which is no role, slab, stack, group or prefix "
                f"of a parameter's name{suggestion(key, known)}"
            )
    thaw = _thaw_steps(_amounts("freeze", freeze, Integral | None), spellings, frozen)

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


def _amounts(argument: str, table: Mapping[str, Any] | None, kind: Any) -> Mapping[str, Any]:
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


def _keys(label: Label, spellings: Sequence[str]) -> set[str]:
    own = {label.role, label.slab, label.stack, f"{label.slab}/{label.role}"} - {""}
    return own.union(*map(prefixes, spellings))


def _thaw_steps(
    freeze: Mapping[str, int | None],
    spellings: Mapping[str, Sequence[str]],
    frozen: Collection[str],
) -> dict[str, int]:
    """For each parameter that is ever trained, the number of steps before it is."""
    holds: dict[str, list[float]] = {name: [] for name in spellings}
    every_spelling = list(itertools.chain(*spellings.values()))
    by_run = _by_run_of_segments(spellings) if freeze else {}
    for pattern, step in freeze.items():
        search, literal = compile_pattern(pattern).search, literal_of(pattern)
        candidates = holds if literal is None else by_run.get(literal, ())
        matched = [name for name in candidates if any(map(search, spellings[name]))]
        if not matched:
            known = (part for name in holds for part in (*prefixes(name), *name.split(".")))
            raise ValueError(
                f"freeze has the pattern {pattern!r}, which matches no parameter{suggestion(pattern, known)}"
            )
        warn_of_unused_choices(pattern, every_spelling)
        for name in matched:
            holds[name].append(math.inf if step is None else step)
    steps = {
        name: max(held, default=math.inf if name in frozen else 0) for name, held in holds.items()
    }
    return {name: int(step) for name, step in steps.items() if step < math.inf}


def _by_run_of_segments(spellings: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    """The parameters that hold each run, so that a long list of plain names takes linear time."""
    index: dict[str, set[str]] = {}
    for name, known_as in spellings.items():
        for segments in (spelling.split(".") for spelling in known_as):
            for start, stop in itertools.combinations(range(len(segments) + 1), 2):
                index.setdefault(".".join(segments[start:stop]), set()).add(name)
    return index
