"""The derivative under test, as each mode of differentiation gives it."""

import numpy as np

from parity._core.arrays import Array, finite_or_zero, widened
from parity._core.differences import Direction, Projection, products
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, blaming
from parity._core.side import DifferentiableSide


class ReverseProjection(Projection):
    """Tests the backward pass."""

    def terms(self, direction: Direction, cotangent: Direction | None = None) -> list[Array]:
        gradient = self.gradient
        if cotangent is not None:
            inputs = self.run.inputs.varying(direction)
            results = self.run.evaluate(inputs, cotangents=lambda _: [dict(cotangent)])
            gradient = {p: widened(results[Quantity("gradient", p)][0]) for p in direction}
        return [products(gradient[path], way) for path, way in direction.items()]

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
        with blaming(side):
            pushed = side.pushforward(inputs, direction, self.run.mode(inputs))
        return [
            np.where(np.isfinite(self._centre[path]), products(weights, widened(pushed[path])), 0)
            for path, weights in (cotangent or self.cotangent).items()
            if path in pushed
        ]

    def _gradient(self) -> dict[KeyPath, Array]:
        return {path: np.zeros_like(point) for path, point in self.point.items()}
