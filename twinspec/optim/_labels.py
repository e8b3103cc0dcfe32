"""Applies a table of rules: the slab and the role of each parameter."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from twinspec.optim._patterns import compile_pattern, natural_key, warn_of_unused_choices
from twinspec.optim._rules import NUMBER_FIELD, GroupRules, Rule

SHARED = "shared"

# A bare number, or one that is joined to a word for a block. `ln_1` and `fc2` are not slabs.
_NUMBERED = re.compile(
    r"(?<![^.])(|h_?|[^.]*?(?:layer|block|slab|stage)s?_?)(\d+)(?=\.)", re.IGNORECASE
)


class Label(NamedTuple):
    """Sorts in the order of the groups."""

    rank: tuple[object, ...]
    stack: str
    slab: str
    role: str
    decays: bool


class _Block(NamedTuple):
    path: str  # of the stack
    number: int
    has_submodules: bool


def label_parameters(ndims: Mapping[str, int], rules: GroupRules) -> dict[str, Label]:
    blocks = {name: block for name in ndims if (block := _find_block(name, rules))}
    if rules.slab is None and (deep := {b.path for b in blocks.values() if b.has_submodules}):
        # Beside a real stack, a `Sequential` of bare layers is a head or a projector.
        blocks = {name: block for name, block in blocks.items() if block.path in deep}
    stacks = _stack_names({block.path for block in blocks.values()})
    order = list(dict.fromkeys([*rules.order, *(rule.role for rule in rules.rules), "other"]))

    labels, used = {}, set()
    for name, ndim in ndims.items():
        matches = [
            (rule, role)
            for rule in rules.rules
            if (role := _role(rule, rules, name, ndim, name in blocks))
        ]
        used |= {rule for rule, _ in matches}
        template, role = (matches[0][0].role, matches[0][1]) if matches else ("other", "other")
        stack, slab = "", SHARED
        if name in blocks:
            stack = stacks[blocks[name].path]
            slab = f"{stack}.slab{blocks[name].number}".lstrip(".")
        rank = (name in blocks, natural_key(slab), order.index(template), natural_key(role))
        labels[name] = Label(rank, stack, slab, role, template not in rules.no_decay)

    unused = [rule.pattern for rule in rules.rules if rule not in used]
    unused += [rules.slab] if rules.slab and not blocks else []
    if unused and not rules.allow_unused:
        raise ValueError(
            f"the pattern {unused[0]!r} matches no parameter; names look like {next(iter(ndims))!r}. "
            "Fix it, or set allow_unused"
        )
    if not rules.allow_unused:
        for rule in rules.rules:
            warn_of_unused_choices(rule.pattern, ndims, rules.ignore_case)
    return labels


def _role(rule: Rule, rules: GroupRules, name: str, ndim: int, in_slab: bool) -> str | None:
    if rule.within not in ("any", "slab" if in_slab else "shared") or rule.ndim not in (None, ndim):
        return None
    match = compile_pattern(rule.pattern, rules.ignore_case).search(name)
    if match is None:
        return None
    number = int(match[match.lastindex]) if match.lastindex else 0
    return NUMBER_FIELD.sub(lambda field: str(number + int(field[1] or 0)), rule.role)


def _find_block(name: str, rules: GroupRules) -> _Block | None:
    pattern = _NUMBERED if rules.slab is None else compile_pattern(rules.slab, rules.ignore_case)
    match = pattern.search(name)
    if match is None or match.lastindex is None:
        return None
    start, end = match.span(match.lastindex)
    return _Block(name[:start].rstrip("._"), int(name[start:end]), "." in name[end + 1 :])


def _stack_names(paths: set[str]) -> dict[str, str]:
    """For each stack, the fewest segments that tell it from the others. A lone stack needs none."""
    if len(paths) < 2:
        return dict.fromkeys(paths, "")
    split = {path: path.split(".") for path in paths}
    common = len(os.path.commonprefix([segments[:-1] for segments in split.values()]))  # noqa: RUF071
    names = {}
    for path, segments in split.items():
        others = [other for other in split.values() if other is not segments]
        shared = max(len(os.path.commonprefix([segments, other])) for other in others)  # noqa: RUF071
        names[path] = ".".join(segments[common : shared + 1])
    return names
