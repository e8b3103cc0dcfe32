"""Checks that two optimizers would take the same next step from the same state.

Every element of a parameter gets the same values, so its layout does not matter.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from parity._transfer.optimizer_state import (
    OptimizerState,
    Position,
    Probe,
    Trial,
    scheduler_advice,
)
from parity._transfer.schedules import later_steps

_GRADIENT_NORM = 1e-3  # too small to be clipped
_CLIPPED = "large_gradient"
_ROUNDING = 1e-15  # torch's update is read as a difference of two float64 weights


Difference = Literal["schedule", "clipping"]


class Leeway(NamedTuple):
    """The arguments `total_steps` and `allow` of `copy_optimizer_state`."""

    total_steps: int | None
    allow: Collection[Difference]


def check_next_steps(
    states: tuple[OptimizerState, OptimizerState],
    positions: tuple[Position, Position],
    pairs: Sequence[tuple[str, str]],
    elements: int,
    zero_moments: set[str],
    leeway: Leeway,
) -> None:
    """Raise if the next updates differ, or those of any later step of the run.

    Args:
        states: The source's state and the target's.
        positions: Their step counts.
        pairs: The source's name and the target's name for each parameter.
        elements: The total number of parameter elements.
        zero_moments: The source's parameters whose moments are all 0.
    """
    frozen = [state.frozen(position) for state, position in zip(states, positions, strict=True)]
    probes = _probes(_GRADIENT_NORM / math.sqrt(max(elements, 1)))
    counts = positions[0].counts
    if any(counts.values()):  # a parameter that has had no gradient yet is assumed to stay unused
        frozen[0] |= {name for name in zero_moments if counts.get(name) == 0}
    frozen_pairs = [pair for pair in pairs if pair[0] in frozen[0] or pair[1] in frozen[1]]
    if "clipping" in leeway.allow:
        del probes[_CLIPPED]
    if positions[0].steps is None:  # then the target's schedule goes on from where it is
        positions = positions[0], positions[1]._replace(steps=states[1].position.steps)
    steps_left = leeway.total_steps and max(leeway.total_steps - 1 - (positions[1].steps or 0), 0)
    is_free = "schedule" in leeway.allow
    aheads = later_steps(states, positions, 1 if is_free else steps_left)
    # If the next step has a learning rate of 0, only the step after it shows the hyperparameters.
    cases = [(ahead, label) for ahead in (0, *aheads[:1]) for label in probes]
    cases += [
        (ahead, label) for ahead in aheads[1:] for label in ("zero_momentum", "zero_gradient")
    ]

    def trial(side: int, ahead: int, probe: Probe) -> Trial:
        found = dict.fromkeys(states[side].moments, probe)
        for pair in frozen_pairs:
            moments = (0, 0) if pair[0] in zero_moments else probe[2:]
            found[pair[side]] = Probe(probe.weight, 0, *moments)
        return positions[side].later(ahead), found

    ours, theirs = (
        state.next_steps([trial(side, ahead, probes[label]) for ahead, label in cases])
        for side, state in enumerate(states)
    )
    is_zero_update = all(
        abs(x[0]) <= _ROUNDING for step in ours[: len(probes)] for x in step.values()
    )
    tolerance = max(state.tolerance for state in states)
    later: dict[int, str] = {}  # for each later step that differs, how it does
    strict_steps = 1 if is_zero_update else 0  # up to this many steps ahead, a difference raises
    for name, other in pairs:
        failed: dict[str, tuple[float, float, bool]] = {}
        for (ahead, label), *steps in zip(cases, ours, theirs, strict=True):
            found = steps[0].get(name, [0.0]), steps[1].get(other, [0.0])
            size = 1 if len(found[0]) > 2 else probes[label].gradient  # at a learning rate of 1
            floors = [_ROUNDING * (probes[label].weight + size), 0, 0]
            differs = [
                not math.isclose(a, b, rel_tol=tolerance, abs_tol=floor)
                for a, b, floor in zip(*found, floors, strict=False)
            ]
            if any(differs) and ahead <= strict_steps:
                failed.setdefault(label, (found[0][0], found[1][0], any(differs[1:])))
            elif any(differs):
                difference = _later_difference(found[0][0], found[1][0], any(differs[1:]))
                later.setdefault(
                    ahead,
                    "their weight decays differ"
                    if label == "zero_gradient" and not any(differs[1:])
                    else difference,
                )
        if failed:
            raise ValueError(
                f"{states[0].name} and {states[1].name} would take different next steps for "
                f"{name}: {_likely_cause(failed, name, states)}. The target is unchanged"
            )
    if is_free:
        return
    way_out = 'If that is meant, pass allow=["schedule"]. The target is unchanged'
    if later:
        raise ValueError(
            f"the next step is the same, but the two schedules differ at step "
            f"{(positions[1].steps or 0) + min(later)}: {later[min(later)]}{scheduler_advice(*states)}. "
            f"If the run ends before that, pass total_steps. {way_out}"
        )
    if not all(state.is_predictable for state in states):
        raise ValueError(
            "a scheduler has taken fewer steps than its optimizer, as when it is stepped once in an "
            f"epoch, so the later steps cannot be compared. {way_out}"
        )


def _probes(size: float) -> dict[str, Probe]:
    return {
        "opposed_momentum": Probe(1, size, -size / 2, size**2),
        "zero_momentum": Probe(0, size, 0, (size / 100) ** 2),
        "tiny_gradient": Probe(0, 1e-12, 1e-12, 1e-24),
        "zero_gradient": Probe(1, 0, 0, size**2),
        _CLIPPED: Probe(0, 1e6, 0, 0),
    }


def _later_difference(ours: float, theirs: float, moments_differ: bool) -> str:
    if moments_differ:
        return "their betas or momentum differ"
    if not ours:
        return "only the source's learning rate is 0"
    return f"the target's learning rate is {abs(theirs / ours):.7g} times the source's"


def _likely_cause(
    failed: Mapping[str, tuple[float, float, bool]], name: str, states: Sequence[OptimizerState]
) -> str:
    if failed.keys() == {_CLIPPED}:
        return 'only one clips its gradients. If your loop clips for the other, pass allow=["clipping"]'
    failed = {label: found for label, found in failed.items() if label != _CLIPPED}
    ours, theirs, _ = next(iter(failed.values()))
    if failed.keys() <= {"opposed_momentum", "zero_gradient"}:
        if "zero_gradient" not in failed:
            return "one scales its step by the weight, as LAMB does, or by the momentum's direction"
        return "their weight decays differ in size, in kind, or in the parameters that they exclude"
    if any(moments_differ for *_, moments_differ in failed.values()):
        return "their moments are updated differently; compare betas, momentum and dampening"
    if not (ours and theirs):
        return "one leaves it alone, or has a learning rate of 0"
    counts = states[0].position.counts
    count, most = counts.get(name, 0), max(counts.values(), default=0)
    if count != most:
        return f"it has had {count} updates and others {most}, but optax keeps one count"
    ratios = [b / a if a else math.inf for a, b, _ in failed.values()]
    if len(ratios) > 2 and math.isclose(min(ratios), max(ratios), rel_tol=1e-3):
        advice = scheduler_advice(*states) or ". Compare the learning rates and their schedules"
        return f"the target's learning rate is {ratios[0]:.7g} times the source's{advice}"
    return (
        "compare eps, and whether one has Nesterov's momentum, as NAdam does, or is another variant"
    )
