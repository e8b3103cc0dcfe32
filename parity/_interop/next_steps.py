"""Checks that two optimizers would take the same next step from the same state.

Every element of a parameter gets the same numbers, so its layout does not matter.
"""

import math
import warnings
from collections.abc import Mapping, Sequence

from parity._interop.optimizer_state import OptimizerState, Position, Probe, Trial

_GRADIENT_NORM = 1e-3  # of the whole, so that no clipping sets in: torch does that outside
_ROUNDING = 1e-15  # of a weight, from which torch's update is read
_LATER_STEPS = (10, 100, 10**3, 10**4, 10**5, 10**6)


def check_next_steps(
    states: tuple[OptimizerState, OptimizerState],
    positions: tuple[Position, Position],
    pairs: Sequence[tuple[str, str]],
    elements: int,
    idle: set[str],
) -> None:
    """`states` and `positions` are the source's and the target's, and `pairs` holds their names.

    Args:
        idle: The source's parameters whose moments are all 0.
    """
    frozen = [state.frozen(position) for state, position in zip(states, positions, strict=True)]
    probes = _probes(_GRADIENT_NORM / math.sqrt(max(elements, 1)))
    counts = positions[0].counts
    unused = {name for name in idle if counts.get(name) == 0} if any(counts.values()) else set()
    frozen[0] |= unused
    held = [pair for pair in pairs if pair[0] in frozen[0] or pair[1] in frozen[1]]
    foresight = min(state.foresight for state in states) if positions[0].steps is not None else 0
    # The step after the next shows the settings where the next has a learning rate of 0.
    cases = [(ahead, label) for ahead in (0, 1) if ahead <= foresight for label in probes]
    cases += [(ahead, "starting") for ahead in _LATER_STEPS if ahead <= foresight]

    def trial(side: int, ahead: int, probe: Probe) -> Trial:
        found = dict.fromkeys(states[side].moments, probe)
        for pair in held:
            found[pair[side]] = Probe(probe.weight, 0, *((0, 0) if pair[0] in idle else probe[2:]))
        return positions[side].later(ahead), found

    ours, theirs = (
        state.next_steps([trial(side, ahead, probes[label]) for ahead, label in cases])
        for side, state in enumerate(states)
    )
    is_still = all(abs(x[0]) <= _ROUNDING for step in ours[: len(probes)] for x in step.values())
    tolerance, later = max(state.tolerance for state in states), []
    decisive = 1 if is_still else 0  # how many steps ahead a difference is a refusal
    for name, other in pairs:
        failed: dict[str, tuple[float, float, bool]] = {}
        for (ahead, label), *steps in zip(cases, ours, theirs, strict=True):
            found = steps[0].get(name, [0.0]), steps[1].get(other, [0.0])
            size = 1 if len(found[0]) > 2 else probes[label].gradient  # of an update at a rate of 1
            floors = [_ROUNDING * (probes[label].weight + size), 0, 0]
            differs = [
                not math.isclose(a, b, rel_tol=tolerance, abs_tol=floor)
                for a, b, floor in zip(*found, floors, strict=False)
            ]
            if any(differs) and ahead <= decisive:
                failed.setdefault(label, (found[0][0], found[1][0], any(differs[1:])))
            elif any(differs):
                later.append(ahead)
        if failed:
            raise ValueError(
                f"{states[0].name} and {states[1].name} would take different next steps for "
                f"{name}: {_likely_cause(failed, name, states[0].position)}. The target is unchanged"
            )
    if later:
        warnings.warn(
            f"the next step is the same, but the two schedules differ {min(later)} steps later",
            stacklevel=4,
        )
    elif is_still and not foresight and len(held) < len(pairs):
        warnings.warn(
            "the learning rate is 0 now, so weight decay and eps could not be compared. Pass a torch "
            "optimizer as (optimizer, scheduler)",
            stacklevel=4,
        )


def _probes(size: float) -> dict[str, Probe]:
    return {
        "turning": Probe(1, size, -size / 2, size**2),
        "starting": Probe(0, size, 0, (size / 100) ** 2),
        "tiny": Probe(0, 1e-12, 1e-12, 1e-24),
        "resting": Probe(1, 0, 0, size**2),
    }


def _likely_cause(
    failed: Mapping[str, tuple[float, float, bool]], name: str, source: Position
) -> str:
    ours, theirs, _ = next(iter(failed.values()))
    if failed.keys() <= {"turning", "resting"}:
        if "resting" not in failed:
            return "one scales its step by the weight, as LAMB does, or by the momentum's direction"
        return (
            "their weight decays differ in size, in kind, or in the parameters that they leave out"
        )
    if any(moments_differ for *_, moments_differ in failed.values()):
        return "their moments move differently; compare betas, momentum and dampening"
    if not (ours and theirs):
        return "one leaves it alone, or has a learning rate of 0"
    if source.counts.get(name, 0) != (most := max(source.counts.values(), default=0)):
        return f"it has had {source.counts.get(name, 0)} updates and others {most}, but optax counts once"
    ratios = [b / a if a else math.inf for a, b, _ in failed.values()]
    if len(ratios) > 2 and math.isclose(min(ratios), max(ratios), rel_tol=1e-3):
        return (
            f"the target's learning rate is {ratios[0]:.7g} times the source's. Under a schedule, "
            "pass a torch optimizer as (optimizer, scheduler)"
        )
    return (
        "compare eps, and whether one has Nesterov's momentum, as NAdam does, or is another variant"
    )
