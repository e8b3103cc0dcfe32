"""Two models as two sides with the same inputs: the left one's weights and arguments, in its layout."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

import numpy as np

from parity._backends import make_side, make_sides
from parity._core.arrays import FLOAT64, Array, largest, norm, to_numpy, widened
from parity._core.inputs import Constant, Inputs, argument_names
from parity._core.isolation import preserve_rng
from parity._core.pytrees import OUTPUT, KeyPath, Labelled, map_leaves
from parity._core.side import UNCHANGED, Mode, Side
from parity._core.tolerance import distance
from parity._models import Layout
from parity._models.model import Model
from parity._models.names import NameIndex, Rename, owner, renamer
from parity._models.taps import Tap, is_floating
from parity._models.weights import Link, link_weights

_CHANNEL_LAYERS = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm", "Pool", "Upsample", "Shuffle")


class ModulePair:
    """Links the weights and settles the layout. Across frameworks, torch is on the left.

    The right side rearranges the weights inside its function, so its gradients come back in the
    left model's layout and under its names.
    """

    def __init__(
        self, left: Model, right: Model, args: tuple[Any, ...], layout: Layout, rename: Rename
    ) -> None:
        if layout not in get_args(Layout):
            raise ValueError(f"layout is {layout!r}; choose from {get_args(Layout)}")
        is_across = left.framework != right.framework
        if layout == "channels_last" and not is_across:
            raise ValueError("layout is 'channels_last', which needs a torch model and a Flax one")
        self.left, self.right = left, right
        self._args = named_arguments(left, args)
        self.moves_inputs = False
        self._moved_outputs: set[KeyPath] = set()
        self.links: list[Link] = []
        self._statistics: list[Link] = []

        options = {"same": [False], "channels_last": [True], "auto": [True, False]}[layout]
        if layout == "auto" and not (is_across and has_channels(left)):
            options = [False]
        may_move = any(options)
        with preserve_rng():
            # A linen module shows its layers, on whose settings the links depend, only by running.
            if not left.layers:
                can_run(left, args)
            if len(options) > 1 or not right.layers:
                options = list(filter(self._runs_alone, options)) or options
            self._rename = renamer(rename, [*left.aliases, *left.layers])
            self.links = [
                link
                for link in link_weights(left, right, self._rename)
                if link.right_name in (*right.parameters, *right.statistics)
                or not (link.left_name in left.derived or link.right_name in right.derived)
                or link.left_name in left.parameters
            ]
            if left.train:
                self._statistics = [
                    link for link in self.links if link.left_name in left.statistics
                ]
                left.replaces_dropout = right.replaces_dropout = all(
                    any(model.dropout_rates().values()) for model in (left, right)
                )
            self.inputs = self.inputs_with()
            if may_move:
                self._settle_layout(options)

    def inputs_with(self, *extra: Any) -> Inputs:
        linked = {link.left_name for link in self.links} - set(self.left.parameters)
        weights = Labelled({name: self.left.arrays[name] for name in self.left.parameters})
        weights |= {n: Constant(array) for n, array in self.left.arrays.items() if n in linked}
        return Inputs.of((self._args, weights, *extra))

    def run_left(self, args: Labelled, weights: Labelled, tap: Tap | None = None) -> Labelled:
        output, after = self.left.run(weights, tuple(args.values()), tap)
        return Labelled(
            output=output, **{s.left_name: after[s.left_name] for s in self._statistics}
        )

    def run_right(self, args: Labelled, weights: Labelled, tap: Tap | None = None) -> Labelled:
        def move_in(_: KeyPath, leaf: Any) -> Any:
            return move_channels(leaf, 1, -1) if self.moves_inputs else leaf

        def move_out(path: KeyPath, leaf: Any) -> Any:
            return _move_axis(leaf, -1, 1) if path in self._moved_outputs else leaf

        arrays = {}
        for link in self.links:
            whole = weights[link.left_name]
            part = whole if link.rows is ... else whole[link.rows]
            arrays[link.right_name] = link.arrangement.to_right(part)
        moved = map_leaves(move_in, tuple(args.values()), OUTPUT)
        output, after = self.right.run(arrays, moved, tap)
        statistics = {
            s.left_name: s.arrangement.to_left(after[s.right_name]) for s in self._statistics
        }
        return Labelled(map_leaves(move_out, Labelled(output=output, **statistics), OUTPUT))

    def sides(
        self, left_fn: Callable[..., Any] | None = None, right_fn: Callable[..., Any] | None = None
    ) -> tuple[Side, Side]:
        models = self.left, self.right
        frameworks = [model.framework for model in models]
        sides = make_sides(left_fn or self.run_left, right_fn or self.run_right, frameworks)
        for side, model in zip(sides, models, strict=True):
            side.tables = {n: a for n, a in model.arrays.items() if n not in model.parameters}
            side.has_run = model.framework == "jax"  # a Flax module keeps nothing between runs
        return sides

    def overwritten_buffers(self) -> list[str]:
        """The right model's other arrays that are copied over, although they held other values."""
        weights = {*self.right.parameters, *self.right.statistics}
        names = []
        for link in (link for link in self.links if link.right_name not in weights):
            ours = link.arrangement.to_right(to_numpy(self.left.arrays[link.left_name])[link.rows])
            gap = distance(ours, to_numpy(self.right.arrays[link.right_name]))
            names += [link.right_name] if (gap > 1e-5 * largest(widened(ours) * 1.0)).any() else []
        return names

    def frozen(self) -> set[str]:
        """The left model's names for the parameters that either model does not train."""
        theirs = {link.left_name for link in self.links if link.right_name in self.right.frozen}
        return theirs.union(self.left.frozen)

    def layer_names(self) -> dict[str, str]:
        """From each right submodule that has a counterpart on the left to that one's name."""
        index = NameIndex(self.right.layers)
        ours = filter(None, self.left.layers)
        names = {theirs: name for name in ours if (theirs := index.find(self._rename(name)))}
        # Layers whose weights pair up one to one are counterparts too, whatever they are called.
        owners = {(owner(link.left_name), owner(link.right_name)) for link in self.links}
        uses = Counter(name for name, _ in owners)
        taken = set(names.values())
        names |= {
            theirs: name
            for name, theirs in sorted(owners)
            if name and uses[name] == 1 and name not in taken and theirs not in names
        }
        return names | {"": ""}

    def _runs_alone(self, moves_inputs: bool) -> bool:
        self.moves_inputs = moves_inputs
        side = make_side(lambda args: self.run_right(args, Labelled()), self.right.framework)
        return _outputs(side, Inputs.of((self._args,))) is not None

    def _settle_layout(self, options: list[bool]) -> None:
        """Choose by shape and, where several layouts have the right shape, by a clearly better fit."""
        left, right = self.sides()
        expected = _outputs(left, self.inputs) or {}
        trials = []
        for moves_inputs in options:
            self.moves_inputs = moves_inputs
            results = _outputs(right, self.inputs) or {}
            moved, misfit = set(), 0.0
            for path, target in expected.items():
                result = results.get(path, np.empty(0))
                errors = {False: _misfit(result, target)}
                if result.ndim >= 3:
                    errors[True] = _misfit(np.moveaxis(result, -1, 1), target)
                # With a fault in the port neither fits well, and the outputs follow the inputs.
                choice = min(errors, key=lambda m: errors[m] * (1 if m == moves_inputs else 2))
                moved |= {path} if choice else set()
                misfit += errors[choice]
            trials.append((misfit * (1 if moves_inputs else 2), moves_inputs, moved))
        _, self.moves_inputs, self._moved_outputs = min(trials, key=lambda trial: trial[0])


def named_arguments(model: Model, args: tuple[Any, ...]) -> Labelled:
    return Labelled(zip(argument_names(model.signature, len(args)), args, strict=True))


def has_channels(model: Model) -> bool:
    kinds = {kind for layer in model.layers.values() for kind in type(layer).__mro__}
    names = [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.")]
    return any(word in name for name in names for word in _CHANNEL_LAYERS)


def move_channels(leaf: Any, source: int, target: int) -> Any:
    """Anything but a floating array of three or more axes stays as it is."""
    return _move_axis(leaf, source, target) if is_floating(leaf) and leaf.ndim >= 3 else leaf


def can_run(model: Model, args: tuple[Any, ...]) -> bool:
    side = make_side(lambda *args: model.run({}, args)[0], model.framework)
    return _outputs(side, Inputs.of(args)) is not None


def _move_axis(array: Any, source: int, target: int) -> Any:
    axes = list(range(array.ndim))
    axes.insert(target % array.ndim, axes.pop(source))
    return array.transpose(axes)


def _outputs(side: Side, inputs: Inputs) -> dict[KeyPath, Array] | None:
    """At the first setting that runs. If none does, the comparison proper reports it."""
    attempts = [(inputs, UNCHANGED), (inputs.at(FLOAT64), Mode(widen=FLOAT64))]
    for given, mode in attempts:
        with suppress(Exception):
            return side.evaluate(given, None, mode).outputs
    return None


def _misfit(result: Array, target: Array) -> float:
    return norm(distance(result, target)) if result.shape == target.shape else np.inf
