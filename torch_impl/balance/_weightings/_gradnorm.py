"""GradNorm."""

from torch_impl.balance._weightings._common import adam_direction, relative, scaled
from twinspec.balance import LEAST_GRADNORM_FACTOR, BalancerState, GradNorm, Observation


def weigh(settings: GradNorm, state: BalancerState, now: Observation) -> BalancerState:
    progress = {term: abs(ratio) for term, ratio in relative(now, state.first).items()}
    lengths = {term: state.carried[term] * now.norms[term] for term in progress}
    count, total, grads = len(progress), sum(progress.values()), {}
    for term, length in lengths.items():
        slowness = count * progress[term] / total if total else 1.0
        target = sum(lengths.values()) / count * slowness**settings.alpha
        grads[term] = ((length > target) - (length < target)) * now.norms[term]
    directions, moments = adam_direction(state.extra, grads)
    stepped = {
        term: max(state.carried[term] - settings.lr * direction, LEAST_GRADNORM_FACTOR)
        for term, direction in directions.items()
    }
    factors = list(state.carried)
    for term, factor in stepped.items():
        factors[term] = count * factor / sum(stepped.values())
    return scaled(state, now, state.carried)._replace(carried=factors, extra=moments)
