"""Presents two models as two functions of the same arguments and weights, in the left one's layout.

The right function rearranges the weights itself, so its gradients come back in the left model's layout
and under its names. The weights are arguments, so one trace serves for any values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from parity._backends import make_sides
from parity._core.pytrees import LAYERS, OUTPUT, KeyPath, NamedChildren, map_leaves
from parity._core.side import Side
from parity._models.interceptors import Interceptor, Recorder
from parity._models.model import Model
from parity._pairing.channels import Channels, move_axis
from parity._pairing.links import Assembly, Link, assemblies

# The prefixes of weights that only one function takes.
UNLINKED, REMAINDER = "the port's ", "the rest of the port's "


@dataclass(frozen=True)
class Wiring:
    """Two functions `(args, weights)`. They are equal if the same trace serves for both.

    Attributes:
        links: The right arrays that are built from the left weights.
        unlinked: The right arrays that are weights of their own.
        remainders: Each model's arrays that get a second term, for the digits that their dtype lacks.
        tables: The frozen parameters that only the left model holds. They are constants there, so that
            their rounding is allowed for.
        updates: The buffers that count as outputs, since training changes them.
        layer_names: The left name of each right submodule, or None if there are none to record.
    """

    left: Model = field(compare=False)
    right: Model = field(compare=False)
    links: list[Link]
    unlinked: list[str]
    remainders: tuple[list[str], list[str]]
    tables: set[str]
    updates: list[Link]
    channels: Channels
    layer_names: Mapping[str, str] | None

    def sides(self) -> tuple[Side, Side]:
        sides = self.sides_of(self.run_left, self.run_right)
        for side in sides:
            side.records = self.layer_names is not None
        return sides

    def sides_of(
        self, left_fn: Callable[..., Any], right_fn: Callable[..., Any]
    ) -> tuple[Side, Side]:
        models = self.left, self.right
        sides = make_sides(
            left_fn, right_fn, [x.framework for x in models], [x.device for x in models]
        )
        for side, model in zip(sides, models, strict=True):
            side.tables = {name: model.arrays[name] for name in model.buffers}
        return sides

    def run_left(
        self,
        args: NamedChildren,
        weights: NamedChildren,
        interceptor: Interceptor | None = None,
        *,
        records: bool = False,
    ) -> NamedChildren:
        recorder = Recorder()
        arrays = {name: array for name, array in weights.items() if name in self.left.arrays}
        arrays |= {name: arrays[name] + weights[REMAINDER + name] for name in self.remainders[0]}
        output, after = self.left.run(
            arrays, tuple(args.values()), recorder if records else interceptor
        )
        updated = {link.left_name: after[link.left_name] for link in self.updates}
        return NamedChildren({"output": output, **updated, LAYERS: recorder.values})

    def run_right(
        self,
        args: NamedChildren,
        weights: NamedChildren,
        interceptor: Interceptor | None = None,
        *,
        records: bool = False,
    ) -> NamedChildren:
        def move_out(path: KeyPath, leaf: Any) -> Any:
            return move_axis(leaf, -1, 1) if path in self.channels.moved_outputs else leaf

        recorder = Recorder(self.layer_names)
        arrays = {
            name: make(weights, self.right.concatenate) for name, make in self._makers.items()
        }
        arrays |= {name: weights[UNLINKED + name] for name in self.unlinked}
        arrays |= {name: arrays[name] + weights[REMAINDER + name] for name in self.remainders[1]}
        output, after = self.right.run(
            arrays, self.channels.moved(tuple(args.values())), recorder if records else interceptor
        )
        updated = {k.left_name: _read_back(k, after[k.right_name]) for k in self.updates}
        results = map_leaves(move_out, NamedChildren({"output": output, **updated}), OUTPUT)
        return NamedChildren({**results, LAYERS: recorder.values})

    @cached_property
    def _makers(self) -> dict[str, Assembly]:
        return assemblies(self.links, self.right.arrays)


def is_weight(path: KeyPath) -> bool:
    """Whether an input belongs to the second of the two arguments."""
    return path.keys[0] == 1


def _read_back(link: Link, array: Any) -> Any:
    if link.region:
        array = array.reshape(-1)[link.region.of(np.arange(np.prod(array.shape)))]
    layout = link.arrangement
    is_same = layout.left_shape == layout.right_shape and not layout.is_transposed
    return array if is_same and not link.region else layout.to_left(array)
