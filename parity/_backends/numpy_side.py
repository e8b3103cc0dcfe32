"""Runs a NumPy function for the harness. It has no gradients, and cannot be inspected."""

from parity._core.inputs import Inputs
from parity._core.side import (
    UNCHANGED,
    Cotangents,
    Evaluation,
    Inspection,
    Mode,
    Side,
    export_outputs,
)


class NumpySide(Side):
    framework = "numpy"

    def evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None = None, mode: Mode = UNCHANGED
    ) -> Evaluation:
        return Evaluation(export_outputs(self._results(self.fn, inputs, inputs.arrays())), {})

    def inspect(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspection:
        arrays = inputs.arrays()
        evaluation = Evaluation(export_outputs(self._results(self.fn, inputs, arrays)), {})
        return Inspection(
            opaque="NumPy code", written=inputs.changed(arrays), evaluation=evaluation
        )
