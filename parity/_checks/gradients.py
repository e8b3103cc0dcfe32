"""Checks the derivatives of a function or a module against finite differences."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from parity._backends import make_side
from parity._checks import generic
from parity._core.accept import Accept, checked_accept
from parity._core.comparison import start_runs
from parity._core.derivatives import Derivative, check_derivative
from parity._core.errors import SideError
from parity._core.findings import unwritten_findings
from parity._core.inputs import Constant, Inputs
from parity._core.projections import ForwardProjection, ReverseProjection
from parity._core.pytrees import KeyPath, NamedChildren
from parity._core.runs import Run
from parity._core.side import DifferentiableSide, Side, differentiable
from parity._core.usage import check_usage
from parity._hints.functions import with_exception_hints, with_hint
from parity._hints.hint import NO_HINT, Hint
from parity._hints.preconditions import from_preconditions
from parity._isolation import isolated
from parity._models import captures_of, framework_of, load_model
from parity._models.model import Model
from parity._pairing.wiring import is_weight
from parity._report import Report
from twinspec.checks import check_integer

Modes = Sequence[Literal["reverse", "forward"]]

_DERIVATIVES = {
    "reverse": Derivative(ReverseProjection, "derivative"),
    "forward": Derivative(ForwardProjection, "forward-mode derivative"),
}
_SECOND = Derivative(ReverseProjection, "second derivative")


def check_gradients(
    fn: Callable[..., Any],
    *args: Any,
    framework: Literal["torch", "jax"] = "torch",
    order: Literal[1, 2] = 1,
    modes: Modes = ("reverse",),
    accept: Accept | None = None,
    seed: int = 0,
) -> Report:
    """Check the derivatives of a function or a model against finite differences in float64.

    For a random cotangent `u` and a direction `v`, it tests

        u . (J v) = u . (f(x + h v) - f(x - h v)) / (2 h),  as h -> 0

    where `J` is the Jacobian that the framework computes. The step `h` is chosen automatically, and
    the limit is found by Richardson extrapolation. All inputs move at once, along two random
    directions, so the number of evaluations in a passing check does not grow with the input size.
    A failure is traced to one element by bisection.

    Args:
        fn: A function that receives `args` as arrays of its framework and returns a pytree of arrays.
            It may also be any model that `compare_modules` accepts, and then the gradients of its
            trainable parameters are checked too, on its own weights and on random ones.
        *args: NumPy, torch or JAX arrays, or pytrees of them. The gradient of every floating array is
            checked, unless it is wrapped in `Constant`. Other values are passed on unchanged.
        framework: The function's framework, "torch" or "jax". A model's is inferred from its type.
        order: With 2, the derivative of the backward pass is checked too. That needs "reverse" in
            `modes`.
        modes: "reverse" checks the backward pass, and "forward" checks the `jvp`.
        accept: Differences to allow.
        seed: The seed for the random directions and cotangents.

    Returns:
        A report with one finding for each input whose derivative is wrong, up to four in each mode.

    Raises:
        ValueError: If there is no floating array whose gradient can be checked.

    Examples:
        >>> import numpy as np
        >>> from parity import check_gradients
        >>> x = np.linspace(0.5, 2, 1000)
        >>> check_gradients(lambda x: x * x, x, modes=("reverse", "forward")).verdict
        'agree'
        >>> check_gradients(lambda x: x * x.detach(), np.array(3.0)).findings[0].message
        'the derivative is 3 but finite differences give 6'
    """
    check_integer("seed", seed)
    check_modes(modes)
    if framework not in ("torch", "jax"):
        raise ValueError(f"framework is {framework!r}; choose 'torch' or 'jax'")
    if order not in (1, 2) or (order == 2 and "reverse" not in modes):
        raise ValueError(f'order is {order!r}; choose 1, or 2 if modes includes "reverse"')
    check = partial(_check, order=order, modes=modes, accept=checked_accept(accept), seed=seed)
    if not framework_of(fn):
        with isolated(fn, args=args):
            return check(make_side(fn, framework), Inputs.of(args, fn))[0]
    with isolated(*captures_of(fn), args=args, models=fn):
        return _check_model(load_model(fn, train=None), args, check, seed)


def _check(
    side: Side, inputs: Inputs, order: int, modes: Modes, accept: Accept, seed: int
) -> tuple[Report, list[Run]]:
    if not any(inputs.stored[path].size for path in inputs.variables):
        message = "no argument holds a floating array, so there is no gradient to check."
        raise ValueError(" ".join([message, *inputs.notes]))
    side.has_backward = "reverse" in modes
    report = Report(title=f"{side.name} against finite differences")
    runs, inputs = start_runs([side], inputs, report, seed=seed, accept=accept)
    if not inputs.variables:
        raise ValueError("accept ignores every gradient, so there is none to check")
    try:
        for run in runs:
            report.findings += unwritten_findings(run)
            for mode in modes:
                _check_and_explain(run, _DERIVATIVES[mode], report, accept)
            if order == 2 and report.ok:
                _check_second_order(run, report, accept)
            if report.verdict != "differ":
                check_usage(runs, report, accept)
    except SideError as error:
        report.findings.append(error.finding)
    report.notes = list(dict.fromkeys(report.notes))
    return with_exception_hints(report), runs


def check_modes(modes: Modes) -> None:
    if isinstance(modes, str) or not modes or not set(modes) <= _DERIVATIVES.keys():
        raise ValueError(f"modes is {modes!r}; pass a tuple of 'reverse', 'forward' or both")


def _check_model(
    model: Model, args: tuple[Any, ...], check: Callable[..., tuple[Report, list[Run]]], seed: int
) -> Report:
    """Check the model on its own weights and then, since those may hide a fault, on generic ones."""
    trained = set(model.parameters) - set(model.frozen)
    saved = {name: x for name, x in model.arrays.items() if name not in model.non_persistent}
    weights = NamedChildren({n: x if n in trained else Constant(x) for n, x in saved.items()})
    inputs = replace(Inputs.of((model.named_arguments(args), weights)), has_weights=True)
    side = model.side(lambda args, weights: model.run(weights, tuple(args.values()))[0])
    report, runs = check(side, inputs)
    if report.ok:
        learned = {*model.parameters, *model.statistics}
        constant = generic.unlearned(model, saved)
        masks, was_finite = generic.masks_among(constant, runs, inputs), generic.is_finite(runs[0])
        paths = {path.name: path for path in inputs.stored if is_weight(path)}
        notes = []
        for arrays, note in generic.generic_weights(model, learned | constant, masks, seed):
            found, runs = check(side, inputs.updated({paths[n]: x for n, x in arrays.items()}))
            is_usable = runs and generic.stays_finite(runs[0], was_finite) and found.conclusive
            notes = [] if is_usable else [generic.UNUSABLE]
            if is_usable:
                report, notes = (report, []) if found.ok else (found, [note])
                break
        report.notes[:0] = notes
    report.notes += model.notes
    if model.frozen:
        report.notes.append(
            f"These parameters are frozen, and were not checked: {', '.join(model.frozen)}."
        )
    return report


def _check_and_explain(run: Run, derivative: Derivative, report: Report, accept: Accept) -> None:
    def passes(sides: list[Side]) -> bool:
        repeated = Report(title="")
        with suppress(SideError):
            check_derivative(Run(sides[0], run.inputs, run.seed), derivative, repeated, accept)
            return repeated.ok
        return False

    if error := check_derivative(run, derivative, report, accept):
        with_hint(report, _detached_hint(run) or from_preconditions([run], passes, error))


def _detached_hint(run: Run) -> Hint:
    names = sorted(path.name for path in run.inspection.detached - run.side.non_differentiable)
    if not names:
        return NO_HINT
    return Hint(
        "stopped_gradient",
        f"No gradient flows from {', '.join(names)}. If that is intended, pass "
        f"`accept=parity.Accept(ignore={names})`.",
    )


def _check_second_order(run: Run, report: Report, accept: Accept) -> None:
    """Check the backward pass as a function of the inputs and the cotangent."""
    side, inputs = run.side, run.inputs
    assert isinstance(side, DifferentiableSide)
    cotangents = {
        KeyPath(("cotangent", *path.keys), f"the cotangent of {path.name}"): (path, array)
        for path, array in run.cotangents(differentiable(run.outputs, side))[-1].items()
    }

    def backward(arrays: dict[KeyPath, Any]) -> list[Any]:
        cotangent = {output: arrays[key] for key, (output, _) in cotangents.items()}
        return list(side.pullback(inputs, arrays, cotangent).values())

    arrays = {**inputs.arrays(), **{key: array for key, (_, array) in cotangents.items()}}
    second = Run(
        replace(side, fn=backward, ignore=(), non_differentiable=frozenset()),
        Inputs.flat(arrays, (*inputs.variables, *cotangents)),
        run.seed,
    )
    if finding := second.check_determinism():
        report.findings.append(finding)
    else:
        check_derivative(second, _SECOND, report, accept)
