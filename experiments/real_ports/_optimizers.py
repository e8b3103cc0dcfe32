"""Every optimizer that both `torch.optim` and optax have, with the settings matched where they can be."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax
from torch import optim

import parity
from experiments.real_ports._case import Case

_LR = 1e-2
# Muon's two Nesterov terms differ, and the two versions add epsilon at different points.
_MUON: dict[str, Any] = {"weight_decay": 0.1, "nesterov": False, "eps": 0.0}


class _Pair(NamedTuple):
    factory: Callable[..., Any]
    transformation: Any
    reason: str = ""  # why they differ, if they do


def _pairs() -> dict[str, _Pair]:
    def pair(kind: Any, transformation: Any, reason: str = "", **settings: Any) -> _Pair:
        return _Pair(partial(kind, **{"lr": _LR} | settings), transformation, reason)

    return {
        "Adadelta": pair(optim.Adadelta, optax.adadelta(_LR)),
        "Adafactor": pair(optim.Adafactor, optax.adafactor(_LR, min_dim_size_to_factor=2)),
        "Adagrad": pair(optim.Adagrad, optax.adagrad(_LR, 0.0, eps=0.0), eps=0.0),
        "Adam": pair(optim.Adam, optax.adam(_LR)),
        "Adam with amsgrad": pair(
            optim.Adam,
            optax.amsgrad(_LR),
            "torch takes the maximum before the bias correction, and optax after it",
            amsgrad=True,
        ),
        "AdamW": pair(optim.AdamW, optax.adamw(_LR, weight_decay=1e-2)),
        "Adamax": pair(optim.Adamax, optax.adamax(_LR)),
        "LBFGS": pair(
            optim.LBFGS,
            optax.lbfgs(1.0, linesearch=None),
            "the first step is divided by the gradient's L1 norm in torch, and its L2 norm in optax",
            lr=1.0,
            max_iter=1,
            history_size=10,
        ),
        "Muon": pair(optim.Muon, optax.contrib.muon(_LR, **_MUON), **_MUON),
        "NAdam": pair(optim.NAdam, optax.nadam(_LR), "only torch has a schedule for the momentum"),
        "RAdam": pair(
            optim.RAdam,
            optax.radam(_LR),
            "torch adds epsilon before the bias correction, and optax after it",
        ),
        "RMSprop": pair(optim.RMSprop, optax.rmsprop(_LR, decay=0.99, eps_in_sqrt=False)),
        "Rprop": pair(optim.Rprop, optax.rprop(_LR), "optax applies the update of the step before"),
        "SGD": pair(optim.SGD, optax.sgd(_LR, 0.9, nesterov=True), momentum=0.9, nesterov=True),
    }


def optimizer_cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    params = {"weight": rng.normal(size=(8, 8)).astype(np.float32)}
    pairs = _pairs()

    def comparison(factory: Any, transformation: Any) -> Callable[[], parity.Report]:
        return partial(parity.compare_optimizers, factory, transformation, params, seed=seed)

    for name, (factory, transformation, reason) in pairs.items():
        yield Case(
            name,
            "float32",
            "real" if reason else "right",
            comparison(factory, transformation),
            reason,
        )
    for key, value in {"learning_rate": 2 * _LR, "weight_decay": 0.0, "beta": 0.5}.items():
        wrong = optax.contrib.muon(**{"learning_rate": _LR} | _MUON | {key: value})
        yield Case("Muon", f"wrong {key}", "planted", comparison(pairs["Muon"].factory, wrong))
