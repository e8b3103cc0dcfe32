"""Presents two models as two sides that take the left model's weights and arguments, in its layout."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from parity._backends import make_side, make_sides
from parity._core.arrays import (
    Array,
    epsilon,
    is_inexact,
    max_abs,
    norm,
    precision_of,
    to_numpy,
    widened,
)
from parity._core.inputs import Constant, Inputs, argument_names
from parity._core.isolation import preserve_rng
from parity._core.program import UntraceableError
from parity._core.pytrees import OUTPUT, KeyPath, NamedChildren, map_leaves
from parity._core.side import Side
from parity._core.tolerance import distance
from parity._models import Layout
from parity._models.interceptors import Interceptor
from parity._models.model import Model
from parity._models.names import NameIndex, Rename, parent_name, renamer
from parity._pairing.by_execution import pair_by_execution, values_of
from parity._pairing.by_name import NamePairing, pair_by_name
from parity._pairing.by_value import Audit, audit
from parity._pairing.channels import (
    can_run,
    has_channels,
    move_axis,
    output_error,
    to_channels_last,
    try_outputs,
)
from parity._pairing.links import Link, assemblies, invert_links
from parity._pairing.pairing import Pairing, reconcile

_OUTPUT_RTOL = 1e-5  # the relative error in the outputs that float32 explains
UNLINKED_PREFIX, _REMAINDER = "the port's ", "the rest of the port's "

# The model whose weights both sides use. With "both", each keeps its own.
WeightOwner = Literal["left", "right", "both"]


class ModulePair:
    """Links two models' weights, and chooses the layout. Across frameworks, torch is on the left.

    The right side rearranges the weights inside its function, so its gradients come back in the
    left model's layout and under its names.

    Attributes:
        links: The links that the right side uses. Its other arrays keep their values.
        unlinked: The names of those other arrays, if each model keeps its weights.
        audit: How the right model's weights differ from the left's, if each keeps its own.
    """

    def __init__(
        self,
        left: Model,
        right: Model,
        args: tuple[Any, ...],
        layout: Layout,
        rename: Rename,
        weight_owner: WeightOwner = "left",
    ) -> None:
        if layout not in get_args(Layout):
            raise ValueError(f"layout is {layout!r}; choose from {get_args(Layout)}")
        is_cross_framework = left.framework != right.framework
        if layout == "channels_last" and not is_cross_framework:
            raise ValueError("layout is 'channels_last', which needs a torch model and a JAX one")
        self.left, self.right, self._weight_owner = left, right, weight_owner
        right.matches_torch = is_cross_framework
        self._args = named_arguments(left, args)
        self.is_channels_last = False
        self._moved_outputs: set[KeyPath] = set()
        self.audit = Audit()
        self.unlinked: list[str] = []
        self._remainders: dict[str, Array] = {}
        self._link([], weight_owner="left")

        options = {"same": [False], "channels_last": [True], "auto": [True, False]}[layout]
        if layout == "auto" and not (is_cross_framework and has_channels(left)):
            options = [False]
        self._may_move = any(options)
        with preserve_rng():
            # The links depend on the layers' settings, and a linen module has no layers until it runs.
            if left.exposes_layers and not left.layers:
                can_run(left, args)
            if len(options) > 1 or (right.exposes_layers and not right.layers):
                options = list(filter(self._runs_alone, options)) or options
            if left.train:
                left.replaces_dropout = right.replaces_dropout = all(
                    any(model.dropout_rates().values()) for model in (left, right)
                )
            self._rename = renamer(rename, [*left.aliases, *left.layers])
            self.pairing = self._pair(
                pair_by_name(left, right, self._rename, is_checked=True), options
            )
            if weight_owner == "both":
                self.audit = audit(left, right, self.pairing.links)
                linked = {link.right_name for link in self.audit.links}
                self.unlinked = [
                    n for n in right.arrays if n not in linked and n not in right.non_persistent
                ]
                self._link(self.audit.links, weight_owner)
                self._choose_layout(options)

    @property
    def is_paired_by_name(self) -> bool:
        return all(link.paired_by == "name" for link in self.pairing.links)

    def inputs_with(self, *extra: Any) -> Inputs:
        linked = {link.left_name for link in self.links} | set(self._from_right)
        varied = set(self.left.parameters) - set(self.audit.unchecked)
        weights = NamedChildren()
        for name, array in (self.left.arrays | self._from_right).items():
            if name in varied or name in linked or name in self.audit.unchecked:
                weights[name] = array if name in varied else Constant(array)
        weights |= {
            UNLINKED_PREFIX + name: Constant(values_of(self.right, name)) for name in self.unlinked
        }
        weights |= {
            _REMAINDER + name: Constant(remainder) for name, remainder in self._remainders.items()
        }
        return Inputs.of((self._args, weights, *extra))

    def restore_precision(self, wide: Mapping[str, Array]) -> None:
        """Restore the precision that the right model's own arrays lost by rounding to their dtype.

        The remainder is added as a second term, which has no effect until a run is widened.
        """
        self._remainders = {}
        for name in wide.keys() & set(self.unlinked):
            stored = values_of(self.right, name)
            if is_inexact(stored):
                remainder = wide[name] - stored
                is_rounding = np.abs(remainder) <= 16 * epsilon(precision_of(stored)) * max_abs(
                    wide[name]
                )
                if is_rounding.all() and remainder.any():
                    self._remainders[name] = remainder.astype(stored.dtype)
        self.inputs = self.inputs_with()

    def reload(self) -> None:
        """Read the weights again after they have changed."""
        self._link(self.links, self._weight_owner)
        self.inputs = self.inputs_with()

    @property
    def copies(self) -> bool:
        return self._weight_owner != "both"

    def unlink(self) -> None:
        """Make the right model use only its own arrays."""
        self.unlinked = [
            name for name in self.right.arrays if name not in self.right.non_persistent
        ]
        self._link([], "both")
        self.inputs = self.inputs_with()

    def run_left(
        self, args: NamedChildren, weights: NamedChildren, interceptor: Interceptor | None = None
    ) -> NamedChildren:
        arrays = {name: array for name, array in weights.items() if name in self.left.arrays}
        output, after = self.left.run(arrays, tuple(args.values()), interceptor)
        return NamedChildren(
            output=output, **{s.left_name: after[s.left_name] for s in self._statistics}
        )

    def run_right(
        self, args: NamedChildren, weights: NamedChildren, interceptor: Interceptor | None = None
    ) -> NamedChildren:
        def move_out(path: KeyPath, leaf: Any) -> Any:
            return move_axis(leaf, -1, 1) if path in self._moved_outputs else leaf

        arrays = {
            name: assemble(weights, self.right.concatenate)
            for name, assemble in self._assemblies.items()
        }
        arrays |= {name: weights[UNLINKED_PREFIX + name] for name in self.unlinked}
        arrays |= {name: arrays[name] + weights[_REMAINDER + name] for name in self._remainders}
        output, after = self.right.run(
            arrays, to_channels_last(self.is_channels_last, tuple(args.values())), interceptor
        )
        statistics = {s.left_name: _read_back(s, after[s.right_name]) for s in self._statistics}
        return NamedChildren(
            map_leaves(move_out, NamedChildren(output=output, **statistics), OUTPUT)
        )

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
        """Return the right model's buffers that are overwritten with different values."""
        weights = {*self.right.parameters, *self.right.statistics}
        names = []
        for link in (link for link in self.links if link.right_name not in weights):
            ours = link.value({link.left_name: to_numpy(self.left.arrays[link.left_name])})
            error = distance(ours, to_numpy(self.right.arrays[link.right_name]))
            if (error > 1e-5 * max_abs(widened(ours) * 1.0)).any():
                names.append(link.right_name)
        return names

    def frozen(self) -> set[str]:
        """Return the left model's names for the parameters that either model does not train."""
        theirs = {link.left_name for link in self.links if link.right_name in self.right.frozen}
        return theirs.union(self.left.frozen)

    def layer_names(self) -> dict[str, str]:
        """Map each right submodule that has a counterpart on the left to that counterpart's name."""
        index = NameIndex(self.right.layers)
        ours = [name for name in self.left.layers if name and self.is_paired_by_name]
        # If `rename` drops a wrapper's name, the outer module is the counterpart.
        names = {theirs: name for name in ours[::-1] if (theirs := index.find(self._rename(name)))}
        # Layers whose weights pair up one to one are counterparts too, whatever they are called.
        owners = {
            (parent_name(link.left_name), parent_name(link.right_name))
            for link in self.pairing.links
        }
        uses = Counter(name for name, _ in owners)
        taken = set(names.values())
        names |= {
            theirs: name
            for name, theirs in sorted(owners)
            if name and uses[name] == 1 and name not in taken and theirs not in names
        }
        return names | {"": ""}

    def _pair(self, named: NamePairing, options: list[bool]) -> Pairing:
        """Pair by name if that covers every weight and the outputs agree, and else by execution too."""
        weight_owner: WeightOwner = "right" if self._weight_owner == "right" else "left"
        if not named.problems:
            self._link(named.links, weight_owner)
            if self._choose_layout(options):
                return Pairing(named.links)
        layouts = [partial(to_channels_last, moves) for moves in options]
        try:
            executed = pair_by_execution(self.left, self.right, self._args, layouts, named.links)
            pairing = reconcile(self.left, self.right, named, executed)
        except (UntraceableError, ValueError) as error:
            if not named.problems:
                return Pairing(named.links)
            if self._weight_owner == "both":
                return Pairing([], notes=["The weights could not be paired."])
            if isinstance(error, ValueError):
                raise
            raise named.error(
                f"Nor can they be paired by running the models, since {error}. If the call is at "
                "fault, pass torch_call or jax_call; else pass a converter as weights"
            ) from error
        if pairing.links != named.links or named.problems:
            self._link(pairing.links, weight_owner)
            self._choose_layout(options)
        return pairing

    def _link(self, links: list[Link], weight_owner: WeightOwner) -> None:
        self.links, self._assemblies = links, assemblies(links, self.right.arrays)
        self._from_right: dict[str, Array] = {}
        if weight_owner == "right":
            self._from_right = invert_links(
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

    def _runs_alone(self, is_channels_last: bool) -> bool:
        self.is_channels_last = is_channels_last
        side = make_side(lambda args: self.run_right(args, NamedChildren()), self.right.framework)
        return try_outputs(side, Inputs.of((self._args,))) is not None

    def _choose_layout(self, options: list[bool]) -> bool:
        """Choose the layout by shape and then by a clearly lower error. Return whether outputs agree."""
        self.inputs, self._moved_outputs = self.inputs_with(), set()
        left, right = self.sides()
        expected = try_outputs(left, self.inputs) or {}
        trials = []
        for is_channels_last in options:
            self.is_channels_last = is_channels_last
            results = try_outputs(right, self.inputs) or {}
            moved, error, agrees = set(), 0.0, True
            for path, target in expected.items():
                result = results.get(path, np.empty(0))
                errors = {False: output_error(result, target)}
                if result.ndim >= 3 and self._may_move:
                    errors[True] = output_error(np.moveaxis(result, -1, 1), target)
                # With a fault in the port neither fits well, and the outputs follow the inputs.
                choice = min(errors, key=lambda m: errors[m] * (1 if m == is_channels_last else 2))
                if choice:
                    moved.add(path)
                error += errors[choice]
                if path in results:
                    agrees &= errors[choice] <= _OUTPUT_RTOL * norm(widened(target) * 1.0)
            trials.append((error * (1 if is_channels_last else 2), is_channels_last, moved, agrees))
        _, self.is_channels_last, self._moved_outputs, agrees = min(
            trials, key=lambda trial: trial[0]
        )
        return agrees


def named_arguments(model: Model, args: tuple[Any, ...]) -> NamedChildren:
    return NamedChildren(zip(argument_names(model.signature, len(args)), args, strict=True))


def _read_back(link: Link, array: Any) -> Any:
    if link.region:
        array = array.reshape(-1)[link.region.of(np.arange(np.prod(array.shape)))]
    return link.arrangement.to_left(array)
