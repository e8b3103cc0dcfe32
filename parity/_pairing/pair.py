"""Two models as two sides with the same inputs: the left one's weights and arguments, in its layout."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from parity._backends import make_side, make_sides
from parity._core.arrays import (
    FLOAT64,
    Array,
    epsilon,
    is_inexact,
    largest,
    norm,
    precision_of,
    to_numpy,
    widened,
)
from parity._core.inputs import Constant, Inputs, argument_names
from parity._core.isolation import preserve_rng
from parity._core.program import UntraceableError
from parity._core.pytrees import OUTPUT, KeyPath, Labelled, map_leaves
from parity._core.side import UNCHANGED, Mode, Side
from parity._core.tolerance import distance
from parity._models import Layout
from parity._models.model import Model
from parity._models.names import NameIndex, Rename, owner, renamer
from parity._models.taps import Tap, is_floating
from parity._pairing.by_execution import pair_by_execution, values_of
from parity._pairing.by_name import Named, pair_by_name
from parity._pairing.by_value import Audit, audit
from parity._pairing.links import Link, assemblies, taken_back
from parity._pairing.pairing import Pairing, reconciled

_CHANNEL_LAYERS = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm", "Pool", "Upsample", "Shuffle")
_HOLDS = 1e-5  # a relative gap in the outputs that float32 explains
OWN, _REST = "the port's ", "the rest of the port's "

# Which model's weights both get. With "both", each keeps its own.
Giver = Literal["left", "right", "both"]


class ModulePair:
    """Links the weights and settles the layout. Across frameworks, torch is on the left.

    The right side rearranges the weights inside its function, so its gradients come back in the
    left model's layout and under its names.

    Attributes:
        links: Those that the right side uses. Its other arrays keep their values.
        own: Those other arrays, if each model keeps its weights.
        audit: If each model keeps its weights, how the right one's differ.
    """

    def __init__(
        self,
        left: Model,
        right: Model,
        args: tuple[Any, ...],
        layout: Layout,
        rename: Rename,
        giver: Giver = "left",
    ) -> None:
        if layout not in get_args(Layout):
            raise ValueError(f"layout is {layout!r}; choose from {get_args(Layout)}")
        is_across = left.framework != right.framework
        if layout == "channels_last" and not is_across:
            raise ValueError("layout is 'channels_last', which needs a torch model and a JAX one")
        self.left, self.right, self._giver = left, right, giver
        right.matches_torch = is_across
        self._args = named_arguments(left, args)
        self.moves_inputs = False
        self._moved_outputs: set[KeyPath] = set()
        self.audit = Audit()
        self.own: list[str] = []
        self._rests: dict[str, Array] = {}
        self._link([], giver="left")

        options = {"same": [False], "channels_last": [True], "auto": [True, False]}[layout]
        if layout == "auto" and not (is_across and has_channels(left)):
            options = [False]
        self._may_move = any(options)
        with preserve_rng():
            # A linen module shows its layers, on whose settings the links depend, only by running.
            if left.shows_layers and not left.layers:
                can_run(left, args)
            if len(options) > 1 or (right.shows_layers and not right.layers):
                options = list(filter(self._runs_alone, options)) or options
            if left.train:
                left.replaces_dropout = right.replaces_dropout = all(
                    any(model.dropout_rates().values()) for model in (left, right)
                )
            self._rename = renamer(rename, [*left.aliases, *left.layers])
            self.pairing = self._pair(
                pair_by_name(left, right, self._rename, is_checked=True), options
            )
            if giver == "both":
                self.audit = audit(left, right, self.pairing.links)
                linked = {link.right_name for link in self.audit.links}
                self.own = [n for n in right.arrays if n not in linked and n not in right.derived]
                self._link(self.audit.links, giver)
                self._settle_layout(options)

    @property
    def is_named(self) -> bool:
        return all(link.paired_by == "name" for link in self.pairing.links)

    def inputs_with(self, *extra: Any) -> Inputs:
        linked = {link.left_name for link in self.links} | set(self._given)
        varied = set(self.left.parameters) - set(self.audit.unchecked)
        weights = Labelled()
        for name, array in (self.left.arrays | self._given).items():
            if name in varied or name in linked or name in self.audit.unchecked:
                weights[name] = array if name in varied else Constant(array)
        weights |= {OWN + name: Constant(values_of(self.right, name)) for name in self.own}
        weights |= {_REST + name: Constant(rest) for name, rest in self._rests.items()}
        return Inputs.of((self._args, weights, *extra))

    def refine(self, wide: Mapping[str, Array]) -> None:
        """Give the right model's own arrays the digits that their dtype has rounded away.

        These go in as a second term, which changes nothing until a run is widened.
        """
        self._rests = {}
        for name in wide.keys() & set(self.own):
            held = values_of(self.right, name)
            if is_inexact(held):
                rest = wide[name] - held
                is_rounding = np.abs(rest) <= 16 * epsilon(precision_of(held)) * largest(wide[name])
                self._rests |= (
                    {name: rest.astype(held.dtype)} if is_rounding.all() and rest.any() else {}
                )
        self.inputs = self.inputs_with()

    def reload(self) -> None:
        """After the giver's weights have changed."""
        self._link(self.links, self._giver)
        self.inputs = self.inputs_with()

    @property
    def copies(self) -> bool:
        return self._giver != "both"

    def unlink(self) -> None:
        """Run the right model on its own arrays alone."""
        self.own = [name for name in self.right.arrays if name not in self.right.derived]
        self._link([], "both")
        self.inputs = self.inputs_with()

    def run_left(self, args: Labelled, weights: Labelled, tap: Tap | None = None) -> Labelled:
        arrays = {name: array for name, array in weights.items() if name in self.left.arrays}
        output, after = self.left.run(arrays, tuple(args.values()), tap)
        return Labelled(
            output=output, **{s.left_name: after[s.left_name] for s in self._statistics}
        )

    def run_right(self, args: Labelled, weights: Labelled, tap: Tap | None = None) -> Labelled:
        def move_out(path: KeyPath, leaf: Any) -> Any:
            return _move_axis(leaf, -1, 1) if path in self._moved_outputs else leaf

        arrays = {
            name: make(weights, self.right.concatenate) for name, make in self._makers.items()
        }
        arrays |= {name: weights[OWN + name] for name in self.own}
        arrays |= {name: arrays[name] + weights[_REST + name] for name in self._rests}
        output, after = self.right.run(
            arrays, _moved_in(self.moves_inputs, tuple(args.values())), tap
        )
        statistics = {s.left_name: _read_back(s, after[s.right_name]) for s in self._statistics}
        return Labelled(map_leaves(move_out, Labelled(output=output, **statistics), OUTPUT))

    def sides(
        self, left_fn: Callable[..., Any] | None = None, right_fn: Callable[..., Any] | None = None
    ) -> tuple[Side, Side]:
        models = self.left, self.right
        frameworks = [model.framework for model in models]
        sides = make_sides(left_fn or self.run_left, right_fn or self.run_right, frameworks)
        for side, model in zip(sides, models, strict=True):
            side.tables = {n: a for n, a in model.arrays.items() if n not in model.parameters}
            side.has_run = model.framework == "jax"  # a JAX model keeps nothing between runs
        return sides

    def overwritten_buffers(self) -> list[str]:
        """The right model's other arrays that are copied over, although they held other values."""
        weights = {*self.right.parameters, *self.right.statistics}
        names = []
        for link in (link for link in self.links if link.right_name not in weights):
            ours = link.value({link.left_name: to_numpy(self.left.arrays[link.left_name])})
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
        ours = [name for name in self.left.layers if name and self.is_named]
        # If `rename` drops a wrapper's name, the outer module is the counterpart.
        names = {theirs: name for name in ours[::-1] if (theirs := index.find(self._rename(name)))}
        # Layers whose weights pair up one to one are counterparts too, whatever they are called.
        owners = {(owner(link.left_name), owner(link.right_name)) for link in self.pairing.links}
        uses = Counter(name for name, _ in owners)
        taken = set(names.values())
        names |= {
            theirs: name
            for name, theirs in sorted(owners)
            if name and uses[name] == 1 and name not in taken and theirs not in names
        }
        return names | {"": ""}

    def _pair(self, named: Named, options: list[bool]) -> Pairing:
        """By name if that covers everything and gives the same outputs; else by execution too."""
        giver: Giver = "right" if self._giver == "right" else "left"
        if not named.problems:
            self._link(named.links, giver)
            if self._settle_layout(options):
                return Pairing(named.links)
        layouts = [partial(_moved_in, moves) for moves in options]
        try:
            executed = pair_by_execution(self.left, self.right, self._args, layouts, named.links)
            pairing = reconciled(self.left, self.right, named, executed)
        except (UntraceableError, ValueError) as error:
            if not named.problems:
                return Pairing(named.links)
            if self._giver == "both":
                return Pairing([], notes=["The weights could not be paired."])
            if isinstance(error, ValueError):
                raise
            raise named.error(
                f"Nor can they be paired by running the models, since {error}. If the call is at "
                "fault, pass torch_call or jax_call; else pass a converter as weights"
            ) from error
        if pairing.links != named.links or named.problems:
            self._link(pairing.links, giver)
            self._settle_layout(options)
        return pairing

    def _link(self, links: list[Link], giver: Giver) -> None:
        self.links, self._makers = links, assemblies(links, self.right.arrays)
        self._given: dict[str, Array] = {}
        if giver == "right":
            self._given = taken_back(
                links, *(partial(values_of, m) for m in (self.left, self.right))
            )
        self._statistics = [
            link
            for link in links
            if self.left.train
            and link.left_name in self.left.statistics
            and link.right_name not in self.right.parameters
            and link.part is None
        ]

    def _runs_alone(self, moves_inputs: bool) -> bool:
        self.moves_inputs = moves_inputs
        side = make_side(lambda args: self.run_right(args, Labelled()), self.right.framework)
        return _outputs(side, Inputs.of((self._args,))) is not None

    def _settle_layout(self, options: list[bool]) -> bool:
        """Choose by shape and, where several layouts have the right shape, by a clearly better fit.

        Returns False if the outputs then differ.
        """
        self.inputs, self._moved_outputs = self.inputs_with(), set()
        left, right = self.sides()
        expected = _outputs(left, self.inputs) or {}
        trials = []
        for moves_inputs in options:
            self.moves_inputs = moves_inputs
            results = _outputs(right, self.inputs) or {}
            moved, misfit, holds = set(), 0.0, True
            for path, target in expected.items():
                result = results.get(path, np.empty(0))
                errors = {False: _misfit(result, target)}
                if result.ndim >= 3 and self._may_move:
                    errors[True] = _misfit(np.moveaxis(result, -1, 1), target)
                # With a fault in the port neither fits well, and the outputs follow the inputs.
                choice = min(errors, key=lambda m: errors[m] * (1 if m == moves_inputs else 2))
                moved |= {path} if choice else set()
                misfit += errors[choice]
                holds &= path not in results or errors[choice] <= _HOLDS * norm(
                    widened(target) * 1.0
                )
            trials.append((misfit * (1 if moves_inputs else 2), moves_inputs, moved, holds))
        _, self.moves_inputs, self._moved_outputs, holds = min(trials, key=lambda trial: trial[0])
        return holds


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


def _moved_in(moves: bool, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return map_leaves(lambda _, leaf: move_channels(leaf, 1, -1), args, OUTPUT) if moves else args


def _read_back(link: Link, array: Any) -> Any:
    if link.region:
        array = array.reshape(-1)[link.region.of(np.arange(np.prod(array.shape)))]
    return link.arrangement.to_left(array)


def _move_axis(array: Any, source: int, target: int) -> Any:
    axes = list(range(array.ndim))
    axes.insert(target % array.ndim, axes.pop(source))
    return array.transpose(axes)


def _outputs(side: Side, inputs: Inputs) -> dict[KeyPath, Array] | None:
    """At the first setting that runs. If none does, the comparison proper reports it."""
    attempts = [(inputs, UNCHANGED), (inputs.at(FLOAT64), Mode(widen=FLOAT64))]
    for given, mode in attempts:
        with suppress(Exception):
            return side.evaluate(given.varying(()), None, mode).outputs
    return None


def _misfit(result: Array, target: Array) -> float:
    return norm(distance(result, target)) if result.shape == target.shape else np.inf
