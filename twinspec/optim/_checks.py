"""AdamW's defaults, and the checks of its settings and of a saved state."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

LR = 3e-4
WEIGHT_DECAY = 0.1
BETAS = (0.9, 0.999)
EPS = 1e-8


def check_adam_settings(lr: Any, weight_decay: Any, betas: Any, eps: Any) -> None:
    """A schedule in place of `lr`, or an array in place of any number, is accepted unchecked."""
    for name, value in {"lr": lr, "weight_decay": weight_decay, "eps": eps}.items():
        if isinstance(value, str):
            raise TypeError(f"{name} is the string {value!r}; pass a number")
        if isinstance(value, Real) and not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} is {value}; it must be finite and 0 or more")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas is {betas}; it must be two numbers in [0, 1)")


def check_same_groups(
    ours: Mapping[str, Mapping[str, Any]], saved: Mapping[str, Mapping[str, Any]]
) -> None:
    """Raises unless a saved state has our groups. Both give each parameter's shape, by group."""
    differences = [f"it lacks the group {name}" for name in ours if name not in saved]
    differences += [f"it has an extra group {name}" for name in saved if name not in ours]
    for group in (name for name in ours if name in saved):
        for name in sorted(ours[group].keys() | saved[group].keys()):
            here, there = (side[group].get(name) for side in (ours, saved))
            if here is None or there is None:
                differences.append(f"its {group} {'lacks' if there is None else 'also has'} {name}")
            elif tuple(here) != tuple(there):
                differences.append(f"its {name} has shape {list(there)}, not {list(here)}")
    if differences:
        more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
        raise ValueError(
            f"the state is from other groups: {'; '.join(differences[:6])}{more}. "
            "Build the optimizer with the model, rules and keys that it was saved with"
        )
