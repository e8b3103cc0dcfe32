"""Scales the weights until the activations pass each constant that either side clamps them to.

Large weights also make right code differ: scores tie once they saturate, and overcome a finite mask. So a
difference counts only if it goes away when the clamps that were idle on the example are taken out.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity._core.arrays import FLOAT32, epsilon, is_inexact, widened
from parity._core.inputs import Inputs
from parity._core.program import Program, Step
from parity._core.tolerance import relative_error
from parity._exploring.limits import Limit, clamps_in, scalars_in
from parity._exploring.trials import Explorer, Failure, Trial
from parity._pairing.pair import Pair

_MAX_ROUNDS = 8
_MIN_FACTOR, _MAX_FACTOR = 1.25, 4  # of one round. Most activations grow with its square.
_PROGRESS = 1.1  # an activation that grows less is bounded, as after a norm or a tanh
_PASSING = 0.98  # the quantile that must pass, since a lone number may be masked or go unselected
_EXPLAINED = 8  # how much the error must fall without the clamps

# A side, the calls that lead to a clamp, its bound, and how many such clamps ran before.
Visit = tuple[int, Any, float, int]


def explore_scale(explorer: Explorer) -> Failure | None:
    pair, programs, scale = explorer.pair, explorer.programs, 1.0
    clamps, reach = _measure(explorer, pair, programs)
    idle = {visit[:3] for visit, share in reach.items() if share <= 1}
    tested = {visit[:3] for visit, share in reach.items() if share > 1}
    waiting = {visit: share for visit, share in reach.items() if share <= 1}
    obstacle = "larger weights did not reach it"
    for _ in range(_MAX_ROUNDS):
        if not waiting:
            break
        needed = (_PROGRESS / max(*waiting.values(), 1e-3)) ** 0.5
        scale = math.ceil(4 * scale * min(max(needed, _MIN_FACTOR), _MAX_FACTOR)) / 4
        if (pair := _scaled(explorer.pair, scale)) is None:  # type: ignore[assignment]
            break
        programs = [explorer.program(pair, side) for side in (0, 1)]
        now, reach = _measure(explorer, pair, programs)
        passed = [visit for visit in waiting if reach.get(visit, 0) > 1]
        trial = explorer.attempt(pair) if passed else None
        if trial and trial.outcome == "differ" and _is_due_to(idle, trial, programs):
            acting = [[now[v] for v in passed if v[0] == side] for side in (0, 1)]
            note = (
                f"They differ once the weights are {scale:g} times as large, so that activations pass "
                f"the bound {now[passed[0]]}."
            )
            return Failure(trial.pair, note, acting)
        if trial and trial.outcome != "agree":
            obstacle = "the models cannot be compared on weights that reach it"
            break
        tested |= {visit[:3] for visit in passed}
        growing = (
            v for v, share in waiting.items() if _PROGRESS * max(share, 0) < reach.get(v, 0) <= 1
        )
        waiting = {visit: reach[visit] for visit in growing}
    if missed := [limit for visit, limit in clamps.items() if visit[:3] in idle - tested]:
        explorer.untested.append(
            f"Few or no activations passed the bound {missed[0]}, and {obstacle}. "
            "Pass inputs or weights that do."
        )
    return None


def _scaled(pair: Pair, scale: float) -> Pair | None:
    """Below float32's rounding, a difference is such as that at the threshold of torch's softplus."""
    model = pair.right if pair.converter and pair.is_reversed else pair.left
    linked = {name for link in pair.links for name in link.sources}
    names = [n for n in model.parameters if n not in model.frozen or n in linked]
    arrays = {n: model.values(n) for n in names if pair.converter or n in linked}
    scaled = {n: (widened(x) * scale).astype(x.dtype) for n, x in arrays.items() if is_inexact(x)}
    rtol = max(pair.accept.rtol or 0, epsilon(FLOAT32))
    try:
        return pair.with_weights(scaled).with_inputs({}, replace(pair.accept, rtol=rtol))
    except Exception:  # the converter rejects such values
        return None


def _visits(pair: Pair, side: int, program: Program) -> dict[Visit, Limit]:
    floating = [n for p, n in program.inputs.items() if is_inexact(pair.inputs.stored[p])]
    found, counts = {}, Counter[Any]()
    for limit in clamps_in(program, floating):
        assert limit.step is not None
        clamp = side, (limit.step.source.stack, limit.step.source.layer), limit.value
        found[*clamp, counts[clamp]] = limit
        counts[clamp] += 1
    return found


def _measure(
    explorer: Explorer, pair: Pair, programs: Sequence[Program | None]
) -> tuple[dict[Visit, Limit], dict[Visit, float]]:
    """Each clamp, and how far its more extreme numbers get, as a share of its bound."""
    clamps: dict[Visit, Limit] = {}
    reach: dict[Visit, float] = {}
    for side, program in enumerate(programs):
        if program is None or not (visits := _visits(pair, side, program)):
            continue
        clamps |= visits
        scalars = scalars_in(program)

        def observe(visit: Visit, step: Step, scalars: Any = scalars) -> Callable[..., Any]:
            def compute(*arrays: Any) -> Any:
                given = zip(step.inputs, arrays, strict=True)
                operand = next(array for node, array in given if node not in scalars)
                if is_inexact(operand) and operand.size:
                    reach[visit] = float(np.nanquantile(widened(operand).real / visit[2], _PASSING))
                return step.compute(*arrays)

            return compute

        _replay(explorer.inputs(pair, side), program, visits, observe)
    return clamps, reach


def _is_due_to(idle: Collection[Any], trial: Trial, programs: Sequence[Program | None]) -> bool:
    """Whether the sides are much closer with these clamps' bounds at infinity."""
    outputs = []
    for side, program in enumerate(programs):
        if program is None:
            outputs.append(trial.runs[side].outputs)
            continue
        scalars = scalars_in(program)

        def unbounded(visit: Visit, step: Step, scalars: Any = scalars) -> Callable[..., Any]:
            def far(number: Any) -> Any:
                return math.copysign(math.inf, number) if number == visit[2] else number

            def compute(*arrays: Any, **options: Any) -> Any:
                operands = [
                    np.full_like(x, far(visit[2])) if scalars.get(node) == visit[2] else x
                    for node, x in zip(step.inputs, arrays, strict=True)
                ]
                if step.literals:
                    options["literals"] = tuple(map(far, options.get("literals", step.literals)))
                return step.compute(*operands, **options)

            return compute

        visits = {v: x for v, x in _visits(trial.pair, side, program).items() if v[:3] in idle}
        replayed = _replay(trial.runs[side].inputs, program, visits, unbounded)
        outputs.append({path: trial.runs[side].side.masked(x) for path, x in replayed.items()})
    ours, theirs = (run.outputs for run in trial.runs)
    return all(
        path in outputs[0]
        and path in outputs[1]
        and _EXPLAINED * relative_error(outputs[1][path], outputs[0][path])
        < relative_error(theirs[path], ours[path])
        for _, path in trial.failures
    )


def _replay(
    inputs: Inputs,
    program: Program,
    visits: dict[Visit, Limit],
    wrap: Callable[[Visit, Step], Callable[..., Any]],
) -> dict[Any, Any]:
    """Runs the program with the steps of these clamps wrapped. Returns its outputs, if it can be run."""
    wrapped: dict[int, Step] = {}
    for visit, limit in visits.items():
        step = wrapped.get(id(limit.step), limit.step)
        assert step is not None
        wrapped[id(limit.step)] = step._replace(compute=wrap(visit, step))
    changed = replace(program, steps=[wrapped.get(id(step), step) for step in program.steps])
    ends = set(program.outputs.values())
    try:
        with np.errstate(all="ignore"):
            values = {n: x for n, x in changed.run(changed.feed(inputs.array, {})) if n in ends}
    except Exception:  # as after a custom kernel, or where the data decides a shape
        return {}
    return {path: values[node] for path, node in program.outputs.items() if node in values}
