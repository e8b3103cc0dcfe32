"""Compares the activations of the submodules that two models share, as their runs recorded them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity._core.accuracy import find_inaccuracies
from parity._core.arrays import Array, norm
from parity._core.comparison import compare_sides
from parity._core.mathematics import ValueComparison
from parity._core.pytrees import NamedChildren
from parity._core.runs import Quantity, Results, Run
from parity._core.tolerance import distance
from parity._models.interceptors import ROOT, Activation, End, ModuleCall, Recorder
from parity._pairing.arrangement import Arrangement, batch_first, channels_last, in_order
from parity._pairing.pair import Pair
from parity._report import Measurement

# Where a value enters a submodule and where it leaves, keyed by whether the pass is backward.
ENDS: dict[bool, tuple[End, End]] = {False: ("input", "output"), True: ("output", "input")}


class Divergence(NamedTuple):
    """The left model's first wrong submodule, and the first activation that differs, with its values."""

    name: str
    activation: Activation | None = None
    values: tuple[Array, Array] | None = None
    detail: str = ""


class Layers:
    """The activations of a forward pass.

    Attributes:
        left: The left model's, in the order in which they were computed.
        paired: The calls that both models have recorded, in order.
    """

    def __init__(self, pair: Pair, runs: tuple[Run, Run]) -> None:
        self._pair, self._runs, self._accept = pair, runs, replace(pair.accept, ignore=())
        self.left, right = (
            {_activation(q): x for q, x in run.results.items() if q.kind == "layer"} for run in runs
        )
        layouts = {a: _layout(x, right[a], pair) for a, x in self.left.items() if a in right}
        self._layouts = {activation: found for activation, found in layouts.items() if found}
        unfitting = layouts.keys() - self._layouts.keys()
        self._wrong_shape = {a for a in unfitting if not _broadcasts(self.left[a], right[a])}
        self.paired = list(
            dict.fromkeys([ROOT, *(activation.module_call for activation in layouts)])
        )

    def compare(
        self, *, backward: bool, accuracy: bool
    ) -> tuple[Divergence | None, list[Measurement]]:
        """Compare the activations or their gradients. With `accuracy`, compare the rounding errors."""
        inputs = self._pair.inputs.varying(())
        if backward:
            zeros = {a: np.zeros(x.left_shape, inputs.precision) for a, x in self._layouts.items()}
            inputs = self._pair.inputs_with(zeros)
            inputs = inputs.varying(
                p for p in inputs.variables if isinstance(p.keys[-1], Activation)
            )
            sides = self._pair.wiring.sides_of(self._shifted_left, self._shifted_right)
            compared = compare_sides(
                *sides, inputs, seed=self._pair.seed, accept=self._accept, accuracy=False
            ).compared
        else:
            left, right = self._runs[0], self._runs[1].rearranged(self._to_left)
            shared = [q for q in left.results if q.kind == "layer" and q in right.results]
            compared = ValueComparison(left, right, shared, self._accept)
        if compared is None:
            return None, []
        quantities = {_activation(q): q for q in compared.worst_elements if q.kind != "output"}
        failures: Collection[Quantity] = compared.failures
        if accuracy:
            failures, _ = find_inaccuracies(
                compared.pair, inputs, compared.worst_elements, self._accept
            )
        differing = {activation for activation, q in quantities.items() if q in failures}
        found = self._descend(
            ROOT, differing if backward else differing | self._wrong_shape, backward
        )
        if found and found.activation in quantities:
            ours, theirs = (run.results[quantities[found.activation]] for run in compared.pair)
            found = found._replace(values=(ours, theirs))
        measurements = [
            compared.worst_elements[q].measurement(q.kind, _label(activation.module_call))
            for activation, q in quantities.items()
            if activation.end == ENDS[backward][1]
        ]
        return found, measurements[:: -1 if backward else 1]

    def paired_parent(self, module_call: ModuleCall) -> ModuleCall:
        parent = module_call.parent or ROOT
        return parent if parent in self.paired else self.paired_parent(parent)

    def _to_left(self, results: Results) -> Results:
        layers = ((q, self._layouts.get(_activation(q))) for q in results if q.kind == "layer")
        return {q: layout.to_left(results[q]) for q, layout in layers if layout}

    # An activation's gradient is that of a zero which is added to it.
    def _shifted_left(
        self, args: NamedChildren, weights: NamedChildren, zeros: Any
    ) -> NamedChildren:
        return self._pair.wiring.run_left(args, weights, Recorder(shifts=zeros))

    def _shifted_right(
        self, args: NamedChildren, weights: NamedChildren, zeros: Any
    ) -> NamedChildren:
        wiring = self._pair.wiring
        shifts = {
            activation: self._layouts[activation].to_right(x) for activation, x in zeros.items()
        }
        return wiring.run_right(args, weights, Recorder(wiring.layer_names, shifts))

    def _descend(
        self, module_call: ModuleCall, differing: Collection[Activation], backward: bool
    ) -> Divergence | None:
        """Recurse into the first child whose inputs agree and whose outputs differ, or return `module_call`.

        A child whose outputs agree is never entered, even if its inner activations differ.
        """
        before, after = ENDS[backward]
        children = [c for c in self.paired[1:] if self.paired_parent(c) == module_call]
        activation = Activation(module_call, after)
        for child in children[:: -1 if backward else 1]:
            result = Activation(child, after)
            if result in self._layouts and result not in differing:
                continue
            if Activation(child, before) in differing:
                activation = Activation(child, before)
                break
            if found := self._descend(child, differing, backward):
                return found
        if activation not in differing:
            return None
        if not children:
            return Divergence(module_call.name, activation)
        is_after_children = activation.module_call == module_call
        neighbour = children[0 if backward else -1] if is_after_children else activation.module_call
        when = "after" if is_after_children != backward else "before"
        detail = f"in its own code, {when} it calls {_label(neighbour)}"
        return Divergence(module_call.name, activation, detail=detail)


def _activation(quantity: Quantity) -> Activation:
    activation = quantity.path.keys[-1]
    assert isinstance(activation, Activation)
    return activation


def _broadcasts(ours: Array, theirs: Array) -> bool:
    """Whether one side may only have repeated the other's values, as positions are for each row."""
    return all(
        a == b or 1 in (a, b) for a, b in zip(ours.shape[::-1], theirs.shape[::-1], strict=False)
    )


def _label(module_call: ModuleCall) -> str:
    name, occurrence = module_call.name or "(whole module)", module_call.occurrence
    return f"{name} (call {occurrence + 1})" if occurrence else name


def _layout(ours: Array, theirs: Array, pair: Pair) -> Arrangement | None:
    """The layout of the right side's values: the model's usual one, unless another fits much better."""
    usual = channels_last(ours.ndim) if pair.channels.are_last else in_order(ours.ndim)
    others = [in_order(ours.ndim), channels_last(ours.ndim), batch_first(ours.ndim)]
    orders = dict.fromkeys(
        [usual, *(others if pair.left.framework != pair.right.framework else ())]
    )

    def mismatch(option: Arrangement) -> float:
        return norm(distance(ours, option.to_left(theirs))) * (1 if option.axes == usual else 2)

    options = [Arrangement(ours.shape, axes, theirs.shape) for axes in orders]
    return min((option for option in options if option.fits), key=mismatch, default=None)
