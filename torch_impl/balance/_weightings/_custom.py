"""A user's own function."""

import torch

from torch_impl.balance._weightings._common import (
    scaled,
)
from twinspec.balance import (
    BalancerState,
    CustomWeighting,
    Observation,
    WeightingInputs,
    check_factors,
)


def weigh(settings: CustomWeighting, state: BalancerState, now: Observation) -> BalancerState:
    active = torch.tensor(now.active, device="cpu")
    table = [now.losses, state.first, state.previous, state.carried, now.norms or now.base]
    losses, first, previous, factors, norms = torch.tensor(table, dtype=torch.float64, device="cpu")
    losses = losses.where(active, 1)
    first, previous = (x.where(x != 0, losses) for x in (first, previous))
    grad_norms = norms.where(active, 1) if settings.needs_grad_norms else None
    inputs = WeightingInputs(now.step, active, losses, first, previous, factors.clone(), grad_norms)
    found = torch.as_tensor(settings.function(inputs), dtype=torch.float64, device="cpu")
    check_factors(tuple(found.shape), len(active))
    found = found.where(active, factors)
    if not (found.isfinite() & (found >= 0)).all():
        raise ValueError(
            f"the weighting returned {found.tolist()}; all must be finite and 0 or more"
        )
    return scaled(state, now, found.tolist())
