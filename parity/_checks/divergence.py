"""Finds the first submodule in which two models differ, in the forward or the backward pass."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity._backends import make_side
from parity._core.accept import Accept
from parity._core.accuracy import find_inaccuracies
from parity._core.arrays import Array, norm
from parity._core.comparison import compare_sides
from parity._core.inputs import Inputs
from parity._core.pytrees import OUTPUT, NamedChildren
from parity._core.runs import Quantity, Run
from parity._core.side import Framework
from parity._core.tolerance import distance
from parity._models.interceptors import ROOT, Activation, End, ModuleCall, Recorder
from parity._pairing.arrangement import Arrangement, batch_first, channels_last, in_order
from parity._pairing.pair import ModulePair
from parity._report import Measurement

# Where a value enters a submodule and where it leaves, keyed by whether the pass is backward.
_ENDS: dict[bool, tuple[End, End]] = {False: ("input", "output"), True: ("output", "input")}


class Divergence(NamedTuple):
    """The left model's first wrong submodule, and the first activation that differs, with its values."""

    name: str
    activation: Activation | None = None
    values: tuple[Array, Array] | None = None
    detail: str = ""


class _ReachedError(Exception):
    """Stops a run once the requested activation has been computed."""


class LayerTrace:
    """One recorded run of both models: the activations that they share, and their layouts."""

    def __init__(self, pair: ModulePair, seed: int, accept: Accept) -> None:
        self._accept = replace(accept, ignore=())
        self._pair, self._seed = pair, seed
        self._names = pair.layer_names()
        self._tree, self._left_values = self._record(pair.left.framework, pair.run_left, None)
        _, right_values = self._record(pair.right.framework, pair.run_right, self._names)
        shared = [activation for activation in self._left_values if activation in right_values]
        arrangements = {
            p: _arrangement(self._left_values[p], right_values[p], pair) for p in shared
        }
        self._arrangements = {p: found for p, found in arrangements.items() if found is not None}
        self._wrong_shape = {
            activation for activation in shared if activation not in self._arrangements
        }
        self._paired = {activation.module_call for activation in shared} | {ROOT}

    @property
    def seen(self) -> set[str]:
        """The left submodules whose counterparts could be recorded."""
        return {module_call.name for module_call in self._paired}

    def forward(self, *, accuracy: bool = False) -> tuple[Divergence | None, list[Measurement]]:
        """Compare every activation or, with `accuracy`, each side's rounding error in it."""

        def left_fn(args: NamedChildren, weights: NamedChildren) -> dict[Activation, Any]:
            self._pair.run_left(args, weights, recorder := Recorder())
            return {activation: recorder.values[activation] for activation in self._arrangements}

        def right_fn(args: NamedChildren, weights: NamedChildren) -> dict[Activation, Any]:
            self._pair.run_right(args, weights, recorder := Recorder(self._names))
            return {
                p: layout.to_left(recorder.values[p]) for p, layout in self._arrangements.items()
            }

        return self._trace(
            left_fn, right_fn, self._pair.inputs.varying(()), backward=False, accuracy=accuracy
        )

    def backward(self, *, accuracy: bool = False) -> tuple[Divergence | None, list[Measurement]]:
        """Compare the gradient of every activation, by adding a zero to it and differentiating that."""

        def left_fn(
            args: NamedChildren, weights: NamedChildren, shifts: dict[Activation, Any]
        ) -> NamedChildren:
            return self._pair.run_left(args, weights, Recorder(shifts=shifts))

        def right_fn(
            args: NamedChildren, weights: NamedChildren, shifts: dict[Activation, Any]
        ) -> NamedChildren:
            shifts = {
                activation: self._arrangements[activation].to_right(zero)
                for activation, zero in shifts.items()
            }
            return self._pair.run_right(args, weights, Recorder(self._names, shifts))

        precision = self._pair.inputs.precision
        zeros = {
            p: np.zeros(layout.left_shape, precision) for p, layout in self._arrangements.items()
        }
        inputs = self._pair.inputs_with(zeros)
        inputs = inputs.varying(
            path for path in inputs.variables if isinstance(path.keys[-1], Activation)
        )
        return self._trace(left_fn, right_fn, inputs, backward=True, accuracy=accuracy)

    def _record(
        self, framework: Framework, call: Callable[..., Any], names: Mapping[str, str] | None
    ) -> tuple[dict[ModuleCall, ModuleCall], dict[Activation, Array]]:
        tree: dict[ModuleCall, ModuleCall] = {}

        def fn(args: NamedChildren, weights: NamedChildren) -> dict[Activation, Any]:
            call(args, weights, recorder := Recorder(names))
            tree.update(recorder.parents)
            return recorder.values

        side = replace(make_side(fn, framework), has_run=True)
        run = Run(side, self._pair.inputs.varying(()), self._seed)
        values: dict[Any, Array] = {path.keys[0]: array for path, array in run.outputs.items()}
        return tree, values

    def _trace(
        self, left_fn: Any, right_fn: Any, inputs: Inputs, *, backward: bool, accuracy: bool
    ) -> tuple[Divergence | None, list[Measurement]]:
        sides = self._pair.sides(left_fn, right_fn)
        compared = compare_sides(
            *sides, inputs, seed=self._seed, accept=self._accept, accuracy=False
        ).compared
        if compared is None:
            return None, []
        quantities: dict[Any, Quantity] = {
            q.path.keys[-1]: q
            for q in compared.worst_elements
            if isinstance(q.path.keys[-1], Activation)
        }
        failures = (
            find_inaccuracies(compared.pair, inputs, compared.worst_elements, self._accept)
            if accuracy
            else compared.failures
        )
        differing = {
            activation for activation, quantity in quantities.items() if quantity in failures
        }
        divergence = self._descend(
            ROOT, differing if backward else differing | self._wrong_shape, backward
        )
        if divergence and divergence.activation in quantities:
            left, right = (run.results[quantities[divergence.activation]] for run in compared.pair)
            divergence = divergence._replace(values=(left, right))

        activations = [p for p in quantities if p.end == _ENDS[backward][1]]
        layers = [
            compared.worst_elements[quantities[activation]].measurement(
                quantities[activation].kind, _label(activation.module_call)
            )
            for activation in (reversed(activations) if backward else activations)
        ]
        return divergence, layers

    def _descend(
        self, module_call: ModuleCall, differing: Collection[Activation], backward: bool
    ) -> Divergence | None:
        """Recurse into the first child whose inputs agree and whose outputs differ, or return `module_call`.

        A child whose outputs agree is never entered, even if its inner activations differ.
        """
        before, after = _ENDS[backward]
        children = [c for c in self._tree if c in self._paired and self._parent(c) == module_call]
        if backward:
            children.reverse()
        activation = Activation(module_call, after)
        for child in children:
            result = Activation(child, after)
            if result in self._arrangements and result not in differing:
                continue
            if Activation(child, before) in differing:
                activation = Activation(child, before)
                break
            if found := self._descend(child, differing, backward):
                return found
        if activation not in differing:
            return None
        if layer := self._unpaired_layer(activation, differing, backward):
            return Divergence(layer.name, activation)
        if not children:
            return Divergence(module_call.name, activation)
        is_after_children = activation.module_call == module_call
        neighbour = _label(children[-1] if is_after_children else activation.module_call)
        when = "after" if is_after_children != backward else "before"
        return Divergence(
            module_call.name, activation, detail=f"in its own code, {when} it calls {neighbour}"
        )

    def _parent(self, module_call: ModuleCall) -> ModuleCall:
        parent = self._tree[module_call]
        return parent if parent in self._paired else self._parent(parent)

    def _unpaired_layer(
        self, activation: Activation, differing: Collection[Activation], backward: bool
    ) -> ModuleCall | None:
        """A leaf layer, plain code in the right model, that leads from a matching value to `activation`."""
        values = self._left_values
        matching = [values[p] for p in self._arrangements if p not in differing]
        for module_call in self._tree.keys() - self._paired - set(self._tree.values()):
            start, end = (values.get(Activation(module_call, end)) for end in _ENDS[backward])
            if start is None or end is None or np.array_equal(start, end):
                continue
            if np.array_equal(end, values[activation]) and any(
                np.array_equal(start, value) for value in matching
            ):
                return module_call
        return None


def value_at(
    pair: ModulePair, activation: Activation, run: Run
) -> Callable[[], dict[Activation, Array]]:
    """A function that runs the left model as far as `activation`, in the same mode as `run`."""

    def up_to_activation(args: NamedChildren, weights: NamedChildren) -> Any:
        recorder = Recorder()

        def intercept(*call: Any) -> Any:
            if activation in recorder.values:
                raise _ReachedError
            return recorder(*call)

        with suppress(_ReachedError):
            pair.run_left(args, weights, intercept)
        return recorder.values[activation]

    side = make_side(up_to_activation, run.side.framework)
    inputs = run.inputs.varying(())
    return lambda: {activation: side.evaluate(inputs, None, run.mode(inputs)).outputs[OUTPUT]}


def _label(module_call: ModuleCall) -> str:
    return (module_call.name or "(whole module)") + (
        f" (call {module_call.occurrence + 1})" if module_call.occurrence else ""
    )


def _arrangement(ours: Array, theirs: Array, pair: ModulePair) -> Arrangement | None:
    """The layout of the right side's values: the model's usual one, unless another fits much better."""
    usual = channels_last(ours.ndim) if pair.is_channels_last else in_order(ours.ndim)
    orders = [usual, in_order(ours.ndim), channels_last(ours.ndim), batch_first(ours.ndim)]

    if pair.left.framework == pair.right.framework:
        orders = orders[:1]

    def mismatch(option: Arrangement) -> float:
        return norm(distance(ours, option.to_left(theirs))) * (1 if option.axes == usual else 2)

    options = [Arrangement(ours.shape, axes, theirs.shape) for axes in orders]
    return min((option for option in options if option.fits), key=mismatch, default=None)
