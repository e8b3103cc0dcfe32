"""Generic weights: distinct random values, at a scale where every branch of a model counts.

A new model has norms of ones, biases and LoRA matrices of zeros and layer scales of 1e-6, and each of
those hides faults. The values must still be ones that training could give, or right code would fail.

A matrix is drawn at a scale that keeps the size of its input, and a vector or a running statistic below
1 unless it starts at 1 or more. Elements that share a sign keep it. A buffer that both sides hold and
that one value fills is drawn as a vector, or as zeros and ones if a condition is computed from it. An
integer of 0 that both hold, such as a count of steps, becomes 3.

These keep their own values: an embedding's padding row, a matrix's only row of zeros, infinite
elements, and any other buffer, such as `inv_freq`. So do, with "loaded", an array that the port stores
in another form and, with a converter, a frozen parameter that is not filled with one value.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from parity._core.arrays import (
    FLOAT64,
    Array,
    is_constant,
    is_inexact,
    max_abs,
    typical_magnitude,
    widened,
)
from parity._core.inputs import Inputs
from parity._core.runs import Run
from parity._models.model import Model

# The size of a vector's elements if they share a sign. One that starts below 1 may be a probability.
_LOW, _HIGH, _HIGH_GAIN = 0.3, 0.9, 1.5
_BIAS = 0.4  # the largest element of any other vector
_GRID = 2.0**-16  # a vector's values are multiples of this, so that `w - 1` is exact in float32
_PERTURBATION = 0.05  # small enough to stay inside most domains
_STEPS_TAKEN = 3  # for a counter of steps

Finiteness = dict[object, tuple[tuple[int, ...], bool]]

HIDDEN = "The model's own weights hide this, so the report is for the model with {}."
UNUSABLE = (
    "The model does not run on random weights, so only its own were tried. Those hide a fault that a "
    "weight of 0 or 1 cancels."
)


def generic_weights(
    model: Model, names: Collection[str], masks: Collection[str], seed: int
) -> Iterator[tuple[dict[str, Array], str]]:
    """Random values for these arrays and then, if the model cannot run on those, perturbed ones.

    Each set comes with a note for a report that it has led to.
    """
    for is_random, kind in (True, "random values in its weights"), (False, "its weights perturbed"):
        rng, arrays = np.random.default_rng(seed), {}
        for name in (name for name in model.arrays if name in names):
            own = model.values(name)
            if name in masks:
                arrays[name] = _random_mask(own, rng)
            elif is_inexact(own) and own.size:
                arrays[name] = _like(own, (_random if is_random else _perturbed)(model, name, rng))
                if (row := _padding_row(model, name)) is not None:
                    arrays[name][row] = own[row]
            elif is_random and own.size == 1 and own.dtype.kind in "iu" and not own.any():
                arrays[name] = own + _STEPS_TAKEN
        if arrays:
            yield arrays, HIDDEN.format(kind)


def unlearned(model: Model, names: Collection[str]) -> set[str]:
    """The buffers and frozen parameters among `names` that one value fills, as before any training."""
    trained = {*model.parameters, *model.statistics} - set(model.frozen)
    arrays = {name: model.values(name) for name in names if name not in trained}
    # A lone whole number above 1 is a setting, such as a count.
    settings = {
        n for n, x in arrays.items() if x.size == 1 and x.item().real > 1 and x.item().real % 1 == 0
    }
    return {name for name, array in arrays.items() if is_constant(array)} - settings


def masks_among(names: Collection[str], runs: Sequence[Run], inputs: Inputs) -> set[str]:
    """The inputs of these names from which either side computes a condition, without any data."""
    masks: set[str] = set()
    for run in runs if names else ():
        try:
            given = run.inputs.varying(())
            program = run.side.program(given, run.mode(given))
            nodes = {node: path.name for path, node in program.inputs.items() if path.name in names}
            floating = [n for p, n in program.inputs.items() if is_inexact(inputs.stored[p])]
            own = program.descendants(nodes) - program.descendants(set(floating) - set(nodes))
            values = program.run(program.feed(given.array, {}))
            conditions = [n for n, x in values if n in own and x.dtype == np.bool_]
            masks |= {nodes[node] for node in program.ancestors(conditions) & set(nodes)}
        except Exception:  # zeros and ones suit a mask, and still show most faults in anything else
            masks |= {
                p.name for p, x in inputs.stored.items() if p.name in names and x.flat[0] in (0, 1)
            }
    return masks | {p.name for p, x in inputs.stored.items() if p.name in names and x.dtype == bool}


def is_finite(run: Run) -> Finiteness:
    """The shape of each of a run's results, and whether it is finite throughout."""
    results = ((q, x) for q, x in run.results.items() if q.kind != "layer")
    return {quantity: (x.shape, bool(np.isfinite(widened(x).sum()))) for quantity, x in results}


def stays_finite(run: Run, before: Finiteness) -> bool:
    """Whether no result that was finite has stopped being so, or has become empty."""
    now = is_finite(run)
    was_usable = (q for q, (shape, finite) in before.items() if q in now and finite and all(shape))
    return all(now[quantity][1] and all(now[quantity][0]) for quantity in was_usable)


def _padding_row(model: Model, name: str) -> int | None:
    """The row that a layer names as such, or else a matrix's only row of zeros."""
    own = model.values(name)
    if (row := model.padding_row(name)) is not None or own.ndim != 2 or min(own.shape) < 2:
        return row
    (zeros,) = np.nonzero(~own.any(1))
    return int(zeros[0]) if len(zeros) == 1 else None


def _random(model: Model, name: str, rng: np.random.Generator) -> Array:
    own = model.values(name)
    unit = _uniform(own, rng)
    sign = _sign(own) or int(name not in model.parameters)  # a buffer of zeros may be a variance
    if own.squeeze().ndim < 2 or (sign and is_constant(own)):
        high = _HIGH_GAIN if max_abs(own) >= 1 else _HIGH
        values = sign * (_LOW + (high - _LOW) * unit) if sign else _BIAS * (2 * unit - 1)
        return np.asarray(np.round(values / _GRID) * _GRID)
    # A product with it keeps the size of its input. Where the input axis is unknown, it may shrink it.
    outputs = {"last": own.shape[0], "first": own.shape[-1]}.get(model.input_axis(name) or "")
    fan_in = own.size / outputs if outputs else max(own.size / max(own.shape), *own.shape)
    unit += 0.5 if sign else -0.5
    unit *= sign / fan_in if sign else (12 / fan_in) ** 0.5
    return unit


def _perturbed(model: Model, name: str, rng: np.random.Generator) -> Array:
    own = widened(model.values(name))
    change = _PERTURBATION * _uniform(own, rng)
    return np.asarray(
        np.where(own == 0, (_sign(own) or 1) * typical_magnitude(own) * change, own * (1 - change))
    )


def _random_mask(own: Array, rng: np.random.Generator) -> Array:
    """Zeros and ones. Each row keeps its first element, so that none is masked whole."""
    if not own.ndim or not np.isin(own, (0, 1)).all():
        return own
    mask = rng.integers(2, size=own.shape).astype(own.dtype)
    mask[..., 0] = own[..., 0]
    return mask


def _uniform(like: Array, rng: np.random.Generator) -> Array:
    if like.dtype.kind == "c":
        return np.asarray(rng.random(like.shape) + 0.5j * rng.uniform(-1, 1, like.shape))
    return np.asarray(rng.random(like.shape, np.float64 if like.dtype == FLOAT64 else np.float32))


def _sign(array: Array) -> int:
    """The sign that all the elements other than 0 share, or 0."""
    if array.dtype.kind == "c":
        return 0
    return int(array.max() > 0) - int(array.min() < 0)


def _like(own: Array, values: Array) -> Array:
    """The values in the dtype of `own`, but for its infinities, which are part of the model."""
    values = np.asarray(values, own.dtype)
    np.copyto(values, own, where=np.isinf(own))
    return values
