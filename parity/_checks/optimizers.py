"""Compares two optimizers by giving them the same gradients, step by step."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity._backends import make_sides
from parity._checks.optimizer_report import Trajectory, summarise
from parity._core.accept import Accept, check_ignored, checked_accept, is_ignored
from parity._core.arrays import Array, is_array, is_inexact, to_numpy
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Inputs
from parity._core.pytrees import KeyPath, leaves, map_leaves
from parity._core.side import Framework
from parity._core.training_loop import MAX_STEPS_TAKEN, Plan, sample_steps
from parity._hints.functions import with_exception_hints, with_hint
from parity._hints.optimizers import Mismatch, from_steps
from parity._isolation import isolated
from parity._report import Report
from twinspec.checks import check_integer

# Each gets a run of its own: an epsilon shows under small gradients, and clipping under large ones.
MAGNITUDES = (1.0, 1e-3, 1e-7, 1e3)
# optax's Adafactor factors only a matrix whose sides are both 128 or more.
_SMALL, _LARGE, _LARGE_STEPS = (4, 3), (160, 128), 10
_PARAMS = KeyPath((), "params")


def compare_optimizers(
    torch_optimizer: Any,
    jax_optimizer: Any,
    params: Any = None,
    missing_grads: bool = False,
    *,
    steps: int = 100,
    accept: Accept | None = None,
    seed: int = 0,
) -> Report:
    """Check that two optimizers give the same parameters after every step.

    Both get the same random gradients, in four runs with gradients of scale 1, 1e-3, 1e-7 and 1e3.
    Small gradients expose a different epsilon, and large ones expose clipping. The runs are compared
    in float64, and then in the dtype of the parameters.

    Args:
        torch_optimizer: The first optimizer: an optax transformation, or a function that receives a
            list of torch parameters. The function returns an optimizer, or
            `(optimizer, scheduler, clip_fn)` with None for what is unused. Each step calls
            `clip_fn(parameters)` or `clip_fn()`, then the optimizer, and then the scheduler.
        jax_optimizer: The second optimizer, of either kind.
        params: The initial parameters: a pytree of floating arrays, or a torch module for its named
            parameters. optax receives the pytree, and torch its leaves in order. The default is a
            small matrix and a vector, and then for ten steps a large one.
        missing_grads: Whether one parameter has no gradient on every third step. Its gradient is
            then None in torch and 0 in JAX.
        steps: The number of steps, which should cover any schedule. Above 2,000, only a sample of
            the steps is taken, or the first 2,000 if an optimizer needs a closure.
        accept: Differences to allow. Parameters have names such as "params['bias']".
        seed: The seed for the gradients and the default parameters.

    Returns:
        A report in which `first_step` is the first step that differs, counted from 1, and `steps`
        holds the worst error after each step.

    Examples:
        AdamW's default weight decay is 1e-2 in torch and 1e-4 in optax:

        >>> import optax, torch
        >>> from parity import compare_optimizers
        >>> adamw = lambda params: torch.optim.AdamW(params, 1e-3)
        >>> report = compare_optimizers(adamw, optax.adamw(1e-3), steps=5)
        >>> report.first_step
        1
        >>> print(report.hints[0])
        Likely `weight_decay`: it is 0.01 in torch, and JAX acts as if it were 0.0001.
        Pass `weight_decay=0.01` to optax.
    """
    given = {"torch_optimizer": torch_optimizer, "jax_optimizer": jax_optimizer}
    check_integer("steps", steps, 1)
    check_integer("seed", seed)
    rng = np.random.default_rng(seed)
    compare = partial(_compare, given, missing_grads, checked_accept(accept), seed, rng)
    report = compare(_parameters(params, _SMALL, rng), steps, MAGNITUDES)
    if params is None and report.verdict != "differ":
        large = compare(_parameters(None, _LARGE, rng), min(steps, _LARGE_STEPS), MAGNITUDES[:1])
        if large.first_step is not None:
            large.notes.insert(
                0, f"They agree on a matrix of {_SMALL}, but not on one of {_LARGE}."
            )
            return large
    return report


def _compare(
    given: dict[str, Any],
    missing_grads: bool,
    allowed: Accept,
    seed: int,
    rng: np.random.Generator,
    pytree: Any,
    steps: int,
    magnitudes: Sequence[float],
) -> Report:
    optimizers = [_Optimizer(optimizer, name) for name, optimizer in given.items()]
    start = leaves(pytree, _PARAMS)
    check_ignored(allowed, [path.name for path in start])
    names = {i: p.name for i, p in enumerate(start) if not is_ignored(p.name, allowed.ignore)}
    if allowed.only_at is not None:
        raise ValueError("only_at masks positions, which parameters do not have; use ignore")
    if not names:
        raise ValueError("accept ignores every parameter, so there is nothing to compare")
    accept_by_index = replace(
        allowed, ignore=[f"output[{i}]" for i in range(len(start)) if i not in names]
    )

    with isolated(*given.values()):
        plan = _plan(optimizers, pytree, steps, missing_grads)
        first, second = (optimizer.loop(pytree, plan) for optimizer in optimizers)
        sides = make_sides(first, second, [optimizer.framework for optimizer in optimizers])
        comparisons = {}
        for magnitude in magnitudes:
            gradients = [
                (magnitude * rng.normal(size=(len(missing), *array.shape))).astype(array.dtype)
                for array, missing in zip(start.values(), plan.absent.T, strict=True)
            ]
            for gradient, missing in zip(gradients, plan.absent.T, strict=True):
                gradient[missing] = 0
            inputs = Inputs.of((list(start.values()), gradients)).varying(())
            comparison = compare_sides(*sides, inputs, seed=seed, accept=accept_by_index)
            if comparison.compared is None:
                return with_exception_hints(comparison.report)
            comparisons[magnitude] = comparison
        report, failed = summarise(comparisons, names, plan)
        if failed:
            with_hint(report, from_steps(_mismatch(optimizers, comparisons, failed, plan)))
    report.notes = allowed.notes() + [
        note for note in report.notes if note not in accept_by_index.notes()
    ]
    report.notes += _notes(plan, steps)
    if report.verdict != "differ":
        report.untested.append(
            f"No step after {plan.steps[-1] + 1} was compared. Pass the run's length as `steps`."
        )
    return report


class _Optimizer:
    """A torch optimizer factory or an optax transformation. Only its own framework is imported."""

    def __init__(self, given: Any, argument: str) -> None:
        is_optax = hasattr(given, "init") and hasattr(given, "update")
        if not is_optax and (
            not callable(given) or getattr(given, "__module__", "").startswith("optax.")
        ):
            raise TypeError(
                f"{argument} is a {type(given).__name__}; pass a function of the parameters, such "
                "as lambda params: torch.optim.AdamW(params, 1e-3), or pass an optax "
                "transformation, such as optax.adamw(1e-3)"
            )
        self.framework: Framework = "jax" if is_optax else "torch"
        self._given = given
        self.built: Any = None  # a torch optimizer that has taken no step
        self.schedule: Any = None

    def needs_objective(self, pytree: Any) -> bool:
        if self.framework == "jax":
            from parity._backends import optax_loop

            return optax_loop.needs_objective(self._given, pytree)
        from parity._backends import torch_loop

        with suppress(Exception):  # the comparison reports it
            self.built = torch_loop.build_on_zeros(self._given, [*leaves(pytree, _PARAMS).values()])
            return torch_loop.needs_objective(self.built)
        return False

    def record_schedule(self, pytree: Any, steps: int) -> list[Any]:
        """The learning rate of each group at every step, or a value proportional to it."""
        if self.framework == "jax":
            from parity._backends.optax_loop import step_sizes

            return [step_sizes(self._given, pytree, steps)]
        if self.built is None or self.built.scheduler is None:
            return []
        from parity._backends.torch_loop import Schedule, build

        self.schedule = Schedule(build(self._given, self.built.params), steps)
        return list(self.schedule.learning_rates)

    def loop(self, pytree: Any, plan: Plan) -> Callable[..., Any]:
        if self.framework == "jax":
            from parity._backends.optax_loop import optax_loop

            return optax_loop(self._given, pytree, plan)
        from parity._backends.torch_loop import TorchLoop

        return TorchLoop(self._given, plan, self.schedule)


def _plan(optimizers: list[_Optimizer], pytree: Any, steps: int, missing_grads: bool) -> Plan:
    uses_objective = max(optimizer.needs_objective(pytree) for optimizer in optimizers)
    if uses_objective and missing_grads:
        raise ValueError(
            "missing_grads is set, but one optimizer computes its own gradients with a closure"
        )
    taken = np.arange(min(steps, MAX_STEPS_TAKEN))
    if steps > MAX_STEPS_TAKEN and not uses_objective:
        schedules = [one.record_schedule(pytree, steps) for one in optimizers]
        taken = sample_steps(steps, schedules)
    absent = np.zeros((len(taken), len(leaves(pytree, _PARAMS))), bool)
    for turn, row in enumerate(range(2, len(taken), 3) if missing_grads else ()):
        absent[row, turn % absent.shape[1]] = True
    return Plan(taken, absent, uses_objective)


def _mismatch(
    optimizers: list[_Optimizer],
    comparisons: dict[float, Comparison],
    failed: list[Trajectory],
    plan: Plan,
) -> Mismatch:
    ours = int([optimizer.framework for optimizer in optimizers] == ["jax", "torch"])
    pairs = {
        magnitude: (compared.pair[ours], compared.pair[1 - ours])
        for magnitude, (_, compared, *_) in sorted(comparisons.items(), reverse=True)
        if compared is not None
    }
    failing = {trajectory.magnitude for trajectory in failed}
    first, built = failed[0], optimizers[ours].built
    return Mismatch(
        pairs=[pair for magnitude, pair in pairs.items() if magnitude in failing],
        passing=[pair for magnitude, pair in pairs.items() if magnitude not in failing],
        first=pairs[first.magnitude],
        plan=plan,
        row=first.first_failure,
        leaves=list(dict.fromkeys(trajectory.leaf for trajectory in failed)),
        kind=type(built.optimizer).__name__ if built else "",
        group=built.group_of(first.leaf) if built else {},
    )


def _notes(plan: Plan, steps: int) -> list[str]:
    notes = []
    if plan.uses_objective:
        notes.append("One optimizer needs a closure, so both minimised the same convex loss.")
    if plan.skipped.any():
        notes.append(
            f"{len(plan.steps)} of the {steps} steps were taken. For the others, only schedules and "
            "step counters were advanced, so a difference may begin before the step that is reported."
        )
    elif len(plan.steps) < steps:
        notes.append(f"Only the first {len(plan.steps)} steps were compared.")
    return notes


def _parameters(params: Any, shape: tuple[int, int], rng: np.random.Generator) -> Any:
    if params is None:
        params = {"weight": rng.normal(size=shape), "bias": rng.normal(size=shape[1])}
    elif hasattr(params, "named_parameters"):
        params = dict(params.named_parameters())

    def convert(path: KeyPath, leaf: Any) -> Array:
        if not (is_array(leaf) and is_inexact(array := to_numpy(leaf))):
            raise TypeError(f"{path.name} is not a floating array; every parameter must be one")
        return array

    pytree = map_leaves(convert, params, _PARAMS)
    if not leaves(pytree, _PARAMS):
        raise ValueError("params holds no arrays")
    return pytree
