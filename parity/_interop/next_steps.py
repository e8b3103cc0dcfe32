"""Checks that two optimizers would take the same next step from the same state.

Every element of a parameter gets the same numbers, so its layout does not matter.
"""

import math
from collections.abc import Mapping, Sequence

from parity._interop.optimizer_state import OptimizerState, Position, Probe

_GRADIENT_NORM = 1e-3  # of the whole, so that no clipping sets in: torch does that outside
_ROUNDING = 1e-15  # of a weight, from which torch's update is read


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
    held = [pair for pair in pairs if pair[0] in frozen[0] or pair[1] in frozen[1]]

    def table(side: int, probe: Probe) -> dict[str, Probe]:
        found = dict.fromkeys(states[side].moments, probe)
        for pair in held:
            found[pair[side]] = Probe(probe.weight, 0, *((0, 0) if pair[0] in idle else probe[2:]))
        return found

    ours, theirs = (
        state.next_steps(positions[side], [table(side, probe) for probe in probes.values()])
        for side, state in enumerate(states)
    )
    tolerance = max(state.tolerance for state in states)
    for name, other in pairs:
        failed = {}
        for (label, probe), *steps in zip(probes.items(), ours, theirs, strict=True):
            found = steps[0].get(name, [0.0]), steps[1].get(other, [0.0])
            floors = [_ROUNDING * probe.weight, 0, 0]
            differs = [
                not math.isclose(a, b, rel_tol=tolerance, abs_tol=floor)
                for a, b, floor in zip(*found, floors, strict=False)
            ]
            if any(differs):
                failed[label] = found[0][0], found[1][0], any(differs[1:])
        if failed:
            raise ValueError(
                f"{states[0].name} and {states[1].name} would take different next steps for "
                f"{name}: {_likely_cause(failed, name, states[0].position)}. The target is unchanged"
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
