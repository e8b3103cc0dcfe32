"""GradNorm."""

from torch_impl.balance._weightings._common import adam_direction, loss_ratios, with_factors
from twinspec.balance import MIN_GRADNORM_FACTOR, BalancerState, GradNorm, Observation


def update_weights(settings: GradNorm, state: BalancerState, current: Observation) -> BalancerState:
    progress = {term: abs(ratio) for term, ratio in loss_ratios(current, state.first).items()}
    if any(current.absent) and len(progress) == 1:  # it has nothing to be compared with
        return with_factors(state, current, state.carried)
    weighted_norms = {term: state.carried[term] * current.norms[term] for term in progress}
    count, total, grads = len(progress), sum(progress.values()), {}
    for term, weighted_norm in weighted_norms.items():
        inverse_rate = count * progress[term] / total if total else 1.0
        target = sum(weighted_norms.values()) / count * inverse_rate**settings.alpha
        grads[term] = ((weighted_norm > target) - (weighted_norm < target)) * current.norms[term]
    directions, moments = adam_direction(state.extra, grads)
    stepped = {
        term: max(state.carried[term] - settings.lr * direction, MIN_GRADNORM_FACTOR)
        for term, direction in directions.items()
    }
    factors = list(state.carried)
    kept_sum = sum(factors[term] for term in stepped) if any(current.absent) else count
    for term, factor in stepped.items():
        factors[term] = kept_sum * factor / sum(stepped.values())
    return with_factors(state, current, state.carried)._replace(carried=factors, extra=moments)
