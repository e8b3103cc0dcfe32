"""Feeds a torch optimizer and an optax transformation the same gradients, step by step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._backends import make_side
from parity._core.arrays import Array, is_array, is_inexact, to_numpy, widened
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Inputs
from parity._core.isolation import preserve_rng
from parity._core.mathematics import allowance
from parity._core.pytrees import KeyPath, leaves, map_leaves
from parity._core.tolerance import Gap, distance, worst_gap
from parity._hints.functions import with_exception_hints
from parity._hints.optimizers import Mismatch, from_steps
from parity._report import Finding, Measurement, Report, merge_reports
from twinspec.checks import check_integer

# Each gets a run of its own: an epsilon shows under small gradients, and clipping under large ones.
MAGNITUDES = (1.0, 1e-3, 1e-7, 1e3)
_PARAMS = KeyPath((), "params")


def compare_optimizers(
    torch_optimizer: Callable[[list[Any]], Any],
    jax_optimizer: Any,
    params: Any = None,
    missing_grads: bool = False,
    *,
    steps: int = 100,
    seed: int = 0,
) -> Report:
    """Check that two optimizers move the same parameters alike, in float64.

    `report.first_step` is the first step that differs, counted from 1.

    Example:
        >>> import optax, torch
        >>> adamw = lambda params: torch.optim.AdamW(params, 1e-3)
        >>> compare_optimizers(adamw, optax.adamw(1e-3)).first_step
        1
        >>> compare_optimizers(adamw, optax.adamw(1e-3, weight_decay=1e-2)).verdict
        'agree'

    Args:
        torch_optimizer: Takes a list of parameters. Returns an optimizer, or
            `(optimizer, scheduler, clip_fn)` with None for what is not used. Each step calls
            `clip_fn(parameters)` or `clip_fn()`, then the optimizer, then the scheduler.
        jax_optimizer: An optax transformation.
        params: A pytree of arrays, or a torch module for its named parameters. JAX gets the pytree and
            torch its leaves in order. By default a small matrix and a vector.
        missing_grads: On every third step one parameter has no gradient: None in torch, 0 in JAX.
        steps: Make this at least as long as any schedule.
        seed: Chooses the gradients.
    """
    if not callable(torch_optimizer):
        raise TypeError(
            f"torch_optimizer is a {type(torch_optimizer).__name__}; pass a function of the "
            "parameters, such as lambda params: torch.optim.AdamW(params, 1e-3)"
        )
    if not (hasattr(jax_optimizer, "init") and hasattr(jax_optimizer, "update")):
        raise TypeError(
            f"jax_optimizer is a {type(jax_optimizer).__name__}; pass an optax transformation"
        )
    check_integer("steps", steps, 1)
    check_integer("seed", seed)
    from parity._backends.optimizer_loops import TorchRun, jax_run  # imports both frameworks

    rng = np.random.default_rng(seed)
    pytree = _parameters(params, rng)
    start = leaves(pytree, _PARAMS)
    absent = np.zeros((steps, len(start)), bool)
    for turn, step in enumerate(range(2, steps, 3) if missing_grads else ()):
        absent[step, turn % len(start)] = True

    torch_run = TorchRun(torch_optimizer, absent)
    sides = make_side(torch_run, "torch"), make_side(jax_run(jax_optimizer, pytree), "jax")
    comparisons = {}
    for magnitude in MAGNITUDES:
        gradients = [magnitude * rng.normal(size=(steps, *array.shape)) for array in start.values()]
        for gradient, gaps in zip(gradients, absent.T, strict=True):
            gradient[gaps] = 0
        inputs = Inputs.of((list(start.values()), gradients)).varying(())
        comparison = compare_sides(*sides, inputs, seed=seed, accuracy=False)
        if comparison.pair is None:
            return with_exception_hints(comparison.report)
        comparisons[magnitude] = comparison
    with preserve_rng():
        report = _report(comparisons, list(start), absent, torch_run.optimizer)
    if report.ok and torch_run.scheduler is not None:
        report.notes.append(
            f"Only the schedule's first {steps} steps were compared; steps= sets this."
        )
    return report


def _parameters(params: Any, rng: np.random.Generator) -> Any:
    if params is None:
        params = {"weight": rng.normal(size=(4, 3)), "bias": rng.normal(size=3)}
    elif hasattr(params, "named_parameters"):
        params = dict(params.named_parameters())

    def convert(path: KeyPath, leaf: Any) -> Array:
        if not (is_array(leaf) and is_inexact(array := to_numpy(leaf))):
            raise TypeError(f"{path.name} is not a floating array; every parameter must be one")
        return widened(array)

    pytree = map_leaves(convert, params, _PARAMS)
    if not leaves(pytree, _PARAMS):
        raise ValueError("params holds no arrays")
    return pytree


class _Track(NamedTuple):
    """One parameter's gap after each step, under one size of gradient."""

    name: str
    magnitude: float
    leaf: int
    gaps: list[Gap]
    failed: bool

    @property
    def first_failure(self) -> int:
        return next(step for step, gap in enumerate(self.gaps) if gap.exceeded)

    def finding(self, hint: str) -> Finding:
        gap = self.gaps[self.first_failure]
        return Finding(
            kind="output",
            where=f"step {self.first_failure + 1}",
            message=f"the first difference in {self.name}",
            error=gap.error,
            tolerance=gap.tolerance,
            index=gap.at,
            hint=hint,
        )


def _tracks(magnitude: float, comparison: Comparison, paths: Iterable[KeyPath]) -> Iterator[_Track]:
    _, pair, judgement = comparison
    if pair is None or judgement is None:
        return
    for side in pair:
        side.sensitivity(judgement.precision, judgement.gaps)
    for leaf, (path, quantity) in enumerate(zip(paths, judgement.gaps, strict=True)):
        error = distance(*(side.results[quantity] for side in pair))
        allowed = allowance(pair, quantity, judgement.precision)
        name = f"{path.name} under gradients of size {magnitude:g}"
        gaps = [
            worst_gap(np.asarray(e), np.asarray(a)) for e, a in zip(error, allowed, strict=True)
        ]
        yield _Track(name, magnitude, leaf, gaps, quantity in judgement.failures)


def _report(
    comparisons: Mapping[float, Comparison], paths: list[KeyPath], absent: Array, optimizer: Any
) -> Report:
    def worst(where: str, gaps: Iterable[Gap]) -> Measurement:
        return max((gap.measurement("output", where) for gap in gaps), key=lambda m: m.excess)

    tracks = [track for item in comparisons.items() for track in _tracks(*item, paths)]
    report = merge_reports("torch against jax", (c.report for c in comparisons.values()))
    report.findings = [finding for finding in report.findings if finding.kind == "nan"]
    report.measurements = [worst(track.name, track.gaps) for track in tracks]
    by_step = zip(*(track.gaps for track in tracks), strict=True)
    report.steps = [worst(f"step {step}", gaps) for step, gaps in enumerate(by_step, 1)]
    failed = sorted((track for track in tracks if track.failed), key=lambda t: t.first_failure)
    if not failed:
        return report

    first, step = failed[0], failed[0].first_failure
    runs = {size: comparison.pair for size, comparison in comparisons.items() if comparison.pair}
    missing = bool(absent[step, first.leaf])
    everywhere = len({track.leaf for track in failed}) == len(paths)
    hint = from_steps(
        Mismatch(runs, optimizer, step, first.magnitude, first.leaf, missing, everywhere)
    )
    report.first_step = step + 1
    report.findings = [track.finding(hint) for track in failed]
    return report
