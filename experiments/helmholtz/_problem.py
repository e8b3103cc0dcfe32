"""The Helmholtz problem of Wang, Teng and Perdikaris (2021), in NumPy so both sides get the same data.

`u_xx + u_yy + u = q` on [-1, 1]^2, with `u = 0` on the edges and solution `sin(pi x) sin(4 pi y)`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from torch_impl.balance import LossTerm

TERMS = (LossTerm("residual", main=True), LossTerm("boundary"))
WIDTHS = (2, 50, 50, 50, 1)
POINTS = 128
LEARNING_RATE, DECAY, DECAY_STEPS = 1e-3, 0.9, 1000
LBFGS_POINTS, LBFGS_HISTORY = 2048, 200
INPUT_GAIN = 3**0.5  # gives the coordinates unit variance

Layers = list[tuple[Float[np.ndarray, "inputs outputs"], Float[np.ndarray, "outputs"]]]


class Batches(NamedTuple):
    """The points of some consecutive steps."""

    steps: np.ndarray
    inside: Float[np.ndarray, "steps points 2"]
    source: Float[np.ndarray, "steps points"]
    edges: Float[np.ndarray, "steps 4 points 2"]


def initial_layers(rng: np.random.Generator, widths: tuple[int, ...] = WIDTHS) -> Layers:
    """Glorot's normal weights, and zero biases."""
    return [
        (
            rng.normal(0, (2 / sum(shape)) ** 0.5, shape).astype(np.float32),
            np.zeros(shape[1], np.float32),
        )
        for shape in itertools.pairwise(widths)
    ]


def draw_batches(
    rng: np.random.Generator, steps: int, stride: int, points: int = POINTS
) -> Iterator[Batches]:
    """Fresh points for every step, inside and on each edge; `stride` steps at a time."""
    for start in range(0, steps, stride):
        numbers = np.arange(start, min(start + stride, steps))
        inside, *edges = rng.uniform(-1, 1, (5, len(numbers), points, 2)).astype(np.float32)
        for edge, (axis, end) in zip(edges, itertools.product((0, 1), (-1, 1)), strict=True):
            edge[..., axis] = end
        yield Batches(numbers, inside, (1 - 17 * np.pi**2) * solution(inside), np.stack(edges, 1))


def draw_fixed_batch(rng: np.random.Generator) -> Batches:
    """For L-BFGS: one step's arrays, with as many points on the edges together as inside."""
    step, inside, source, edges = (x[0] for x in next(draw_batches(rng, 1, 1, LBFGS_POINTS)))
    return Batches(step, inside, source, edges[:, : LBFGS_POINTS // 4])


def solution(points: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n"]:
    return np.asarray(np.sin(np.pi * points[..., 0]) * np.sin(4 * np.pi * points[..., 1]))


def error_field(layers: Layers) -> tuple[Float[np.ndarray, "100 100"], float]:
    """The error on the paper's grid, and its L2 norm relative to the solution's."""
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 100)] * 2), axis=-1)
    hidden = INPUT_GAIN * grid
    for weight, bias in layers[:-1]:
        hidden = np.tanh(hidden @ weight + bias)
    error = (hidden @ layers[-1][0] + layers[-1][1])[..., 0] - solution(grid)
    return error, float(np.linalg.norm(error) / np.linalg.norm(solution(grid)))
