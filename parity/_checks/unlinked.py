"""Checks the gradients of weights that the port stores in another form, such as `w - 1`.

Each such weight takes a step. The original's gradient predicts the change in the outputs, and so does the
port's, for the step that the converter makes of it. The two must be equal for each weight apart.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from parity._core.accept import is_ignored
from parity._core.arrays import Array, epsilon, precision_named, typical_magnitude, widened
from parity._core.errors import SideError
from parity._core.runs import Run
from parity._pairing.by_name import join_names
from parity._pairing.converter import Converter
from parity._pairing.pair import Pair
from parity._pairing.wiring import UNLINKED, is_weight
from parity._report import Finding, Report

_STEPS = 2.0 ** -np.arange(2, 12)  # the first is large, since a converter may round to float32
_ROUNDING = 512  # roundings by which two right gradients may differ
_NOISE = 1 / 64  # the share of that for a gradient that is all noise, beside the model's largest
_MARGIN = 4  # on the estimated error of the converter's derivative
_USELESS = 1e-3  # a relative tolerance above which nothing has been shown


def check_unlinked(pair: Pair, report: Report) -> None:
    """Without a converter they cannot be compared, and the report is inconclusive."""
    side = int(bool(pair.converter and pair.is_reversed))
    names = (
        [n for n in pair.right.parameters if n in pair.unlinked] if side else pair.audit.unchecked
    )
    skipped = pair.frozen()
    names = [n for n in names if not (n in skipped or is_ignored(n, pair.accept.ignore))]
    if not names:
        return
    try:
        ours = _gradients(pair, side, (pair.left, pair.right)[side].parameters)
        theirs = _gradients(pair, 1 - side, pair.pairing.computed)
    except SideError:
        ours = theirs = {}
    unchecked = [name for name in names if name not in ours or ours[name].any()]
    if pair.converter and ours:
        unchecked = list(_compare(pair, pair.converter, report, names, ours, theirs))
    if unchecked:
        report.conclusive = False
        cause = (
            "The converter has no usable derivative for {}, so those gradients were not compared. List"
            if pair.converter
            else "No array in the port has the values of {}, so those gradients were not compared. Pass "
            "your converter as `weights`, or list"
        )
        report.notes.append(
            f"{cause.format(join_names(unchecked, 6))} them in `Accept(ignore=...)`."
        )


def _compare(
    pair: Pair,
    converter: Converter,
    report: Report,
    names: list[str],
    ours: Mapping[str, Array],
    theirs: Mapping[str, Array],
) -> Iterator[str]:
    """Add a finding for each weight that differs, and yield those that cannot be judged."""
    rng, rounding = np.random.default_rng(pair.seed), epsilon(precision_named(report.judged_at))
    deltas = {n: _ascent_step(converter.original.values(n), x, rng) for n, x in ours.items()}
    expected = {name: float(np.vdot(ours[name], delta).real) for name, delta in deltas.items()}
    noise, loosest = _NOISE * _ROUNDING * rounding * max(expected.values()), 0.0
    targets = {
        name: [t for t, sources in pair.pairing.computed.items() if name in sources and t in theirs]
        for name in names
    }
    for group in _apart(targets):
        slopes = _slopes(converter, {n: deltas[n] for n in group}, group, theirs, expected)
        for name, found, error in zip(group, *slopes, strict=True):
            rtol = max(_ROUNDING * rounding, pair.accept.rtol or 0)
            tolerance = rtol * expected[name] + noise + _MARGIN * error
            if abs(found - expected[name]) > tolerance:
                report.findings.append(_finding(name, expected[name], found, tolerance))
            elif not error <= _USELESS * expected[name] + noise:
                yield name
            elif expected[name] > noise / rtol:
                loosest = max(loosest, tolerance / expected[name])
    if loosest and report.verdict != "differ":
        report.notes.append(
            f"The port stores {join_names([n for n in names if targets[n]], 6)} in another form, so each "
            f"gradient was compared along one direction, through the converter, to {loosest:.0e}."
        )


def _apart(targets: Mapping[str, list[str]]) -> list[dict[str, list[str]]]:
    """Groups of weights that can take their steps together, since they change different arrays."""
    groups: list[dict[str, list[str]]] = []
    for name, own in targets.items():
        free = (x for x in groups if all(set(own).isdisjoint(other) for other in x.values()))
        if (group := next(free, None)) is None:
            groups.append(group := {})
        group[name] = own
    return groups


def _slopes(
    converter: Converter,
    deltas: Mapping[str, Array],
    targets: Mapping[str, list[str]],
    gradients: Mapping[str, Array],
    expected: Mapping[str, float],
) -> tuple[Array, Array]:
    """The port's derivative for each weight's step, and its error, by Ridders' extrapolation."""
    own = {name: widened(converter.original.values(name)) for name in deltas}
    best, errors = np.zeros(len(deltas)), np.full(len(deltas), np.inf)
    enough, previous = np.array([1e-14 * expected[name] for name in deltas]), list[Array]()
    for step in _STEPS:
        up, down = (
            converter.in_float64({n: own[n] + sign * step * x for n, x in deltas.items()})
            for sign in (1, -1)
        )
        if not (up and down):
            previous = []
            continue
        changes = (
            sum(np.vdot(gradients[t], up[t] - down[t]).real for t in names)
            for names in targets.values()
        )
        row = [np.fromiter(changes, float) / (2 * step)]
        for order, earlier in enumerate(previous, 1):
            row.append(row[-1] + (row[-1] - earlier) / (4**order - 1))
            error = np.abs(row[-1] - earlier)
            best, errors = np.where(error < errors, (row[-1], error), (best, errors))
        if (errors <= enough).all():
            break
        previous = row
    return best, errors


def _gradients(pair: Pair, side: int, names: Collection[str]) -> dict[str, Array]:
    """One side's gradients of its own arrays, under the comparison's first cotangent."""
    prefix = UNLINKED * side
    wanted = {prefix + name for name in names}
    paths = [path for path in pair.inputs.stored if is_weight(path) and path.name in wanted]
    results = Run(pair.sides[side], pair.inputs.varying(paths), pair.seed).results if paths else {}
    return {
        path.name.removeprefix(prefix): widened(value[0])
        for (kind, path), value in results.items()
        if kind == "gradient"
    }


def _ascent_step(weight: Array, gradient: Array, rng: np.random.Generator) -> Array:
    """Along the gradient, so that nothing cancels, and with so few bits that float32 holds the sum."""
    sizes = np.abs(widened(weight))
    sizes = np.where(sizes == 0, typical_magnitude(sizes) if sizes.any() else 1.0, sizes)
    factors = rng.integers(4, 8, sizes.shape) / 8
    return np.asarray(np.sign(gradient) * 2 ** np.floor(np.log2(sizes)) * factors)


def _finding(name: str, expected: float, found: float, tolerance: float) -> Finding:
    return Finding(
        kind="gradient",
        where=name,
        message=f"along one direction, the derivative is {expected:.12g} in the original and, through the "
        f"converter, {found:.12g} in the port",
        error=abs(found - expected),
        tolerance=tolerance,
        hint="Likely the port leaves this weight unused, uses it twice, or stops its gradient.",
        cause="stopped_gradient",
    )
