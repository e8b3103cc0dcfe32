"""Finds the numbers at which a model's behaviour changes: lengths, and the bounds of clamps.

They are read from the layers' settings, and from the constants in one recorded run.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import widened
from parity._core.conventions import LENGTH_SETTING, LONGEST_SETTING
from parity._core.program import Node, Program, Step
from parity._models.model import Model

_COUNTING = ("arange", "iota", "cumsum")
_ORDERING = ("lt", "le", "gt", "ge")
_BOUNDING = ("clamp", "clamp_min", "clamp_max", "hardtanh", "min", "max", "minimum", "maximum")
_DIVIDING = ("div", "floor_divide", "rem", "remainder", "fmod")
_SHIFTING = ("add", "sub", "rsub")
_TRIANGLES = ("tril", "triu")

_LONGEST = 1 << 24  # a larger integer stands for "no limit"
# A smaller bound is an epsilon, which larger activations never reach. A larger one hides masked scores.
_LEAST_BOUND, _GREATEST_BOUND = 1e-2, 1e8
_SETTINGS_DEPTH = 4


class Limit(NamedTuple):
    """A number, and the name of the setting or else the step that holds it."""

    value: float
    setting: str = ""
    step: Step | None = None

    def __str__(self) -> str:
        line = self.step and self.step.source.line
        place = f" at {line.file.rpartition('/')[2]}:{line.line}" if line else ""
        return f"`{self.setting}={self.value:.0f}`" if self.setting else f"{self.value:g}{place}"


class Settings:
    """The integer settings of some models' layers and configs."""

    def __init__(self, models: Collection[Model]) -> None:
        seen: set[int] = set()
        layers = (layer for model in models for layer in model.layers.values())
        self._all = dict.fromkeys(x for layer in layers for x in _integers(layer, "", seen))

    def lengths(self) -> list[Limit]:
        found = (Limit(x, name) for name, x in self._all if LENGTH_SETTING.search(name))
        return [limit for limit in found if 1 < limit.value < _LONGEST]

    def longest(self, at_least: int) -> Limit | None:
        """The declared maximum. A smaller one than the example's length is for another sequence."""
        found = (Limit(x, name) for name, x in self._all if LONGEST_SETTING.fullmatch(name))
        return min((limit for limit in found if limit.value >= at_least), default=None)

    def pad_id(self) -> int:
        return next((x for name, x in self._all if name == "pad_token_id" and x >= 0), 0)


def counted_lengths(program: Program) -> set[int]:
    counters = (step for step in program.steps if step.name in _COUNTING)
    return {size for step in counters for size in program.shapes[step.outputs[0]]}


def lengths_in(program: Program, sizes: Collection[float], given: Collection[Node]) -> list[Limit]:
    """The integers that positions are compared with, divided by, or shifted by before a comparison.

    Positions are the `given` nodes, and whatever counts along an axis of one of these `sizes`.
    """
    counters = (step.outputs[0] for step in program.steps if step.name in _COUNTING)
    roots = [node for node in counters if any(size in sizes for size in program.shapes[node])]
    positions, compared = {*roots, *given}, set[Node]()
    for step in program.steps:  # a lookup or a product leads away from positions
        is_kept = step.kind == "view" or _name(step) in (*_SHIFTING, *_BOUNDING, "abs", "neg")
        if (is_kept or step.name in ("select_n", "where")) and not positions.isdisjoint(
            step.inputs
        ):
            positions.update(step.outputs)
    for step in reversed(program.steps):
        leads_on = step.kind == "view" or _name(step) in _SHIFTING
        if _name(step) in _ORDERING or (leads_on and not compared.isdisjoint(step.outputs)):
            compared.update(step.inputs)
    found, scalars = [], scalars_in(program)
    for step in program.steps:
        is_shift = _name(step) in _SHIFTING and not compared.isdisjoint(step.outputs)
        is_test = is_shift or _name(step) in (*_ORDERING, *_BOUNDING, *_DIVIDING)
        if _name(step) in _TRIANGLES or (is_test and not positions.isdisjoint(step.inputs)):
            numbers = (abs(x) for x in _numbers(step, scalars) if isinstance(x, int))
            found += [Limit(x, step=step) for x in numbers if 1 < x < _LONGEST]
    return found


def clamps_in(program: Program, floating: Collection[Node]) -> list[Limit]:
    """The constants that values which depend on the `floating` inputs are clamped to or compared with."""
    live, scalars = program.descendants(floating), scalars_in(program)
    return [
        Limit(bound, step=step)
        for step in program.steps
        if _name(step) in (*_BOUNDING, *_ORDERING) and not live.isdisjoint(step.inputs)
        for bound in _numbers(step, scalars)
        if _LEAST_BOUND <= abs(bound) <= _GREATEST_BOUND
    ]


def scalars_in(program: Program) -> dict[Node, Any]:
    """The nodes that one known number fills, whatever the inputs are."""
    known = {
        node: np.asarray(x)
        for node, x in program.constants.items()
        if isinstance(x, np.ndarray | np.generic) and x.size == 1 and x.dtype.kind != "c"
    }
    for step in program.steps:
        if not (len(step.outputs) == 1 and all(node in known for node in step.inputs)):
            continue
        if step.kind == "view" and step.inputs:
            known[step.outputs[0]] = known[step.inputs[0]]
        elif step.name in ("scalar_tensor", "full") and step.literals:
            known[step.outputs[0]] = np.asarray(step.literals[-1])
        elif step.inputs and not any(program.shapes[n] for n in (*step.inputs, *step.outputs)):
            with suppress(Exception):  # such as a step that makes a random key
                known[step.outputs[0]] = np.asarray(step.compute(*map(known.get, step.inputs))[0])
    return {n: widened(x).item() for n, x in known.items() if x.dtype.kind not in "bc"}


def _numbers(step: Step, scalars: Mapping[Node, Any]) -> list[Any]:
    return [*step.literals, *(scalars[node] for node in step.inputs if node in scalars)]


def _name(step: Step) -> str:
    return step.name.removesuffix("_")


def _integers(value: Any, name: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, int]]:
    if isinstance(value, int | np.integer):
        if not isinstance(value, bool):
            yield name.lstrip("_"), int(value)
    elif id(value) not in seen and depth < _SETTINGS_DEPTH:
        members: Any = ()
        if isinstance(value, Mapping):
            members = value.items()
        elif isinstance(value, list | tuple):
            members = [(name, item) for item in value[:64]]
        elif not depth or name.endswith(("config", "cfg", "settings", "args")):
            members = getattr(value, "__dict__", {}).items()
        if members:
            seen.add(id(value))
        for key, member in members:
            yield from _integers(member, str(key), seen, depth + 1)
