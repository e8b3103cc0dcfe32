"""The gradients of weights that the port holds in another form, which cannot be compared by element."""

import numpy as np

from parity._checks.converter import Converter
from parity._core.accept import Accept, is_ignored
from parity._core.arrays import Array, is_inexact, norm, typical, widened
from parity._core.runs import Run, SideError
from parity._pairing.by_execution import values_of
from parity._pairing.by_name import some
from parity._pairing.pair import OWN, ModulePair
from parity._report import Finding, Report

# A converter is differenced over this share of each weight. It may well round to float32.
_STEP, _TOLERANCE = 2**-7, 1e-3


def check_unlinked(
    pair: ModulePair, converter: Converter | None, report: Report, seed: int, accept: Accept
) -> None:
    """Compare them along one direction, which a converter carries over; without one, say so."""
    skipped = pair.frozen()
    names = [n for n in pair.audit.unchecked if not (n in skipped or is_ignored(n, accept.ignore))]
    if not names:
        return
    try:
        ours = _gradients(pair, 0, names, seed)
        names = [name for name in names if ours[name].any()]
        # Up the gradient, with an equal share for each weight, so that no fault cancels or drowns.
        moves = {name: _move(values_of(pair.left, name), ours[name]) for name in names}
        gains = {name: float(np.vdot(ours[name], move)) for name, move in moves.items()}
        least = max(min(gains.values(), default=0), 1e-2 * max(gains.values(), default=0))
        moves = {name: move * min(1, least / gains[name]) for name, move in moves.items()}
        carried = _carried(pair, converter, moves)
        theirs = _gradients(pair, 1, [*moves, *carried], seed) if carried else {}
    except SideError:
        carried = {}
    if not names:
        return
    if not carried:
        report.conclusive = False
        report.notes.append(
            f"The port has no counterpart by value for {some(names, 6)}, so those gradients were "
            "not compared. Pass your converter as `weights`, or `ignore` them."
        )
        return
    expected = sum(float(np.vdot(ours[name], move)) for name, move in moves.items())
    found = sum(float(np.vdot(theirs[name], move)) for name, move in (moves | carried).items())
    if abs(found - expected) <= max(_TOLERANCE, accept.rtol or 0) * abs(expected):
        report.notes.append(
            f"The port holds {some(names, 6)} in another form, so those gradients were compared "
            f"along one direction, through the converter, to {_TOLERANCE:g}."
        )
        return
    message = (
        f"along one direction in {some(names, 6)}, which the converter reworks, the derivative is "
        f"{expected:.6g} in the original and {found:.6g} in the port"
    )
    hint = "Likely one of these that the port does not use, uses twice, or cuts the gradient of."
    report.findings.append(Finding(kind="gradient", where=names[0], message=message, hint=hint))


def _gradients(pair: ModulePair, side: int, names: list[str], seed: int) -> dict[str, Array]:
    """Under the comparison's first cotangent."""
    paths = [path for path in pair.inputs.stored if path.keys[0] == 1 and path.name in names]
    results = Run(pair.sides()[side], pair.inputs.varying(paths), seed).results
    return {path.name: value[0] for (kind, path), value in results.items() if kind == "gradient"}


def _move(weight: Array, gradient: Array) -> Array:
    weight = widened(weight)
    size = typical(weight) if norm(weight) else 1.0
    return np.asarray(_STEP * np.sign(gradient) * np.where(weight == 0, size, np.abs(weight)))


def _carried(
    pair: ModulePair, converter: Converter | None, moves: dict[str, Array]
) -> dict[str, Array]:
    """How the port's own arrays move, by a central difference."""
    if converter is None or converter.original is not pair.left or not moves:
        return {}
    up, down = converter.wide(moves), converter.wide({n: -move for n, move in moves.items()})
    names = [name for name in pair.own if name in up and name in down and is_inexact(up[name])]
    return {OWN + name: (up[name] - down[name]) / 2 for name in names}
