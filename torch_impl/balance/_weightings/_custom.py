"""A user's own function."""

import torch

from torch_impl.balance._weightings._common import with_factors
from twinspec.balance import (
    BalancerState,
    CustomWeighting,
    Observation,
    WeightingInputs,
    check_factors,
)


def update_weights(
    settings: CustomWeighting, state: BalancerState, current: Observation
) -> BalancerState:
    active = torch.tensor(current.active, device="cpu")
    given_norms = current.norms or current.base  # Without norms, any row of that length will do.
    table = [current.losses, state.first, state.previous, state.carried, given_norms]
    losses, first, previous, factors, norms = torch.tensor(table, dtype=torch.float64, device="cpu")
    losses = losses.where(active, 1)
    first, previous = (x.where(x != 0, losses) for x in (first, previous))
    grad_norms = norms.where(active, 1) if settings.needs_grad_norms else None
    inputs = WeightingInputs(
        current.step, active, losses, first, previous, factors.clone(), grad_norms
    )
    result = torch.as_tensor(settings.function(inputs), dtype=torch.float64, device="cpu")
    check_factors(tuple(result.shape), len(active))
    result = result.where(active, factors)
    if not (result.isfinite() & (result >= 0)).all():
        raise ValueError(
            f"the weighting returned {result.tolist()}; all must be finite and 0 or more"
        )
    return with_factors(state, current, result.tolist())
