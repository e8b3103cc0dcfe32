"""The derivative under test, in reverse mode and in forward mode."""

import numpy as np

from parity._core.arrays import Array, finite_or_zero, widened
from parity._core.differences import Direction, Projection, products
from parity._core.errors import raising_side_errors
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity
from parity._core.side import DifferentiableSide


class ReverseProjection(Projection):
    """Tests the backward pass."""

    def terms(self, direction: Direction, cotangent: Direction | None = None) -> list[Array]:
        gradient = self.gradient
        if cotangent is not None:
            inputs = self.run.inputs.varying(direction)
            results = self.run.evaluate(inputs, cotangents=lambda _: [dict(cotangent)])
            gradient = {p: widened(results[Quantity("gradient", p)][0]) for p in direction}
        return [products(gradient[path], tangent) for path, tangent in direction.items()]

    def _gradient(self) -> dict[KeyPath, Array]:
        results = self.run.results
        return {
            path: finite_or_zero(widened(results[Quantity("gradient", path)][self._draw]))
            for path in self.point
        }


class ForwardProjection(Projection):
    """Tests forward-mode differentiation: the `jvp`."""

    def terms(self, direction: Direction, cotangent: Direction | None = None) -> list[Array]:
        side, inputs = self.run.side, self.run.inputs
        assert isinstance(side, DifferentiableSide)
        with raising_side_errors(side):
            output_tangents = side.pushforward(inputs, direction, self.run.mode(inputs))
        return [
            np.where(
                np.isfinite(self._centre[path]),
                products(weights, widened(output_tangents[path])),
                0,
            )
            for path, weights in (cotangent or self.cotangent).items()
            if path in output_tangents
        ]

    def _gradient(self) -> dict[KeyPath, Array]:
        return {path: np.zeros_like(point) for path, point in self.point.items()}
