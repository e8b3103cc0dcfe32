"""Maps the Gram matrix of `m` gradients to the `m` coefficients of their combination.

The matrices are tiny, so the work is done on the host, where a call costs least. Every rule reads
only norms and cosines, so none depends on the gradients' scale.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_impl.balance._combiners import _config, _mgda, _pcgrad, _protect_main, _upgrad
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext, Observation, check_coefficients

_COMBINERS: dict[str, Callable[[Matrix, CombinerContext], list[float]]] = {
    "protect_main": _protect_main.coefficients,
    "pcgrad": _pcgrad.coefficients,
    "upgrad": _upgrad.coefficients,
    "config": _config.coefficients,
    "mgda": _mgda.coefficients,
}


def combine(
    combiner: Any, gram: Matrix, weights: list[float], current: Observation, dtype: torch.dtype
) -> list[float]:
    """Returns the factor on each unweighted gradient. `gram` and `weights` cover the active terms only."""
    if combiner == "sum" or not weights:
        return weights
    weighted = [
        [own * other * dot for other, dot in zip(weights, row, strict=True)]
        for own, row in zip(weights, gram, strict=True)
    ]
    if callable(combiner):
        result = _from_function(combiner, torch.tensor(weighted, dtype=dtype))
    else:
        has_main = current.main is not None and current.active[current.main]
        main = sum(current.active[: current.main]) if has_main else -1
        context = CombinerContext(
            current.seed, current.step, main, len(gram), torch.finfo(dtype).eps
        )
        result = _COMBINERS[combiner](weighted, context)
    return [weight * x for weight, x in zip(weights, result, strict=True)]


def _from_function(combiner: Callable[[torch.Tensor], Any], gram: torch.Tensor) -> list[float]:
    given = torch.as_tensor(combiner(gram), dtype=torch.float64)
    check_coefficients(tuple(given.shape), len(gram))
    if not given.isfinite().all():
        raise ValueError(f"the combiner returned {given.tolist()}; all must be finite")
    return given.tolist()
