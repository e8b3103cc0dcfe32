"""Checks the gradients of weights that the port stores in another form, such as `w - 1`."""

import numpy as np

from parity._core.accept import is_ignored
from parity._core.arrays import Array, is_inexact, norm, typical_magnitude, widened
from parity._core.runs import Run, SideError
from parity._pairing.by_name import join_names
from parity._pairing.pair import Pair
from parity._pairing.wiring import UNLINKED, is_weight
from parity._report import Finding, Report

# The relative step through the converter is large, since a converter may round to float32.
_STEP, _TOLERANCE = 2**-7, 1e-3


def check_unlinked(pair: Pair, report: Report) -> None:
    """Compare them along one direction, mapped through the converter. Without one, add a note."""
    skipped, accept = pair.frozen(), pair.accept
    names = [n for n in pair.audit.unchecked if not (n in skipped or is_ignored(n, accept.ignore))]
    if not names:
        return
    try:
        ours = _gradients(pair, 0, names)
        names = [name for name in names if ours[name].any()]
        # Step along the gradient, scaled so that no weight's error cancels or is hidden by another's.
        deltas = {name: _ascent_step(pair.left.values(name), ours[name]) for name in names}
        gains = {name: float(np.vdot(ours[name], delta)) for name, delta in deltas.items()}
        least = max(min(gains.values(), default=0), 1e-2 * max(gains.values(), default=0))
        deltas = {name: delta * min(1, least / gains[name]) for name, delta in deltas.items()}
        port_deltas = _port_deltas(pair, deltas)
        theirs = _gradients(pair, 1, [*deltas, *port_deltas]) if port_deltas else {}
    except SideError:
        port_deltas = {}
    if not names:
        return
    if not port_deltas:
        report.conclusive = False
        report.notes.append(
            f"No array in the port has the values of {join_names(names, 6)}, so those gradients were not "
            "compared. Pass your converter as `weights`, or list them in `Accept(ignore=...)`."
        )
        return
    expected = sum(float(np.vdot(ours[name], delta)) for name, delta in deltas.items())
    found = sum(
        float(np.vdot(theirs[name], delta)) for name, delta in (deltas | port_deltas).items()
    )
    if abs(found - expected) <= max(_TOLERANCE, accept.rtol or 0) * abs(expected):
        report.notes.append(
            f"The port stores {join_names(names, 6)} in another form, so those gradients were compared "
            f"along one direction, through the converter, to a relative error of {_TOLERANCE:g}."
        )
        return
    message = (
        f"along one direction in {join_names(names, 6)}, which the converter transforms, the derivative is "
        f"{expected:.6g} in the original and {found:.6g} in the port"
    )
    hint = (
        "Likely the port leaves one of these weights unused, uses it twice, or stops its gradient."
    )
    report.findings.append(
        Finding(
            kind="gradient", where=names[0], message=message, hint=hint, cause="stopped_gradient"
        )
    )


def _gradients(pair: Pair, side: int, names: list[str]) -> dict[str, Array]:
    """One side's gradients of the named weights, under the comparison's first cotangent."""
    paths = [path for path in pair.inputs.stored if is_weight(path) and path.name in names]
    results = Run(pair.sides[side], pair.inputs.varying(paths), pair.seed).results
    return {path.name: value[0] for (kind, path), value in results.items() if kind == "gradient"}


def _ascent_step(weight: Array, gradient: Array) -> Array:
    weight = widened(weight)
    size = typical_magnitude(weight) if norm(weight) else 1.0
    return np.asarray(_STEP * np.sign(gradient) * np.where(weight == 0, size, np.abs(weight)))


def _port_deltas(pair: Pair, deltas: dict[str, Array]) -> dict[str, Array]:
    """The change in the port's arrays for these changes in the original's, by a central difference."""
    if (converter := pair.converter) is None or pair.is_reversed or not deltas:
        return {}
    up, down = (
        converter.in_float64(deltas),
        converter.in_float64({n: -delta for n, delta in deltas.items()}),
    )
    names = [name for name in pair.unlinked if name in up and name in down and is_inexact(up[name])]
    return {UNLINKED + name: (up[name] - down[name]) / 2 for name in names}
