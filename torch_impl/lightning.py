"""Callbacks for Lightning's Trainer. Needs the `lightning` extra."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_impl.balance import Balancer
from torch_impl.optim import SlabAdamW, StepStats

__all__ = ["BalancerCallback", "SlabStatsCallback"]


class BalancerCallback(Callback):
    """Keeps a balancer's state in each checkpoint, and restores it on a resume."""

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer

    @property
    def state_key(self) -> str:
        return f"gradtwin balancer of {sorted(term.name for term in self._balancer.terms)}"

    def state_dict(self) -> dict[str, Any]:
        return self._balancer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._balancer.load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step and not self._balancer.state_dict()["calls"]:
            warnings.warn(
                f"the checkpoint holds no {self.state_key}, so its weights are not restored",
                stacklevel=1,
            )


class SlabStatsCallback(Callback):
    """Hands a `SlabAdamW`'s statistics to every logger, each `log_every_n_steps` steps of its own.

    If the optimizer has `stats_every`, that decides the steps instead.
    """

    _logged: StepStats | None = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        own = _optimizer(trainer)
        every, step = getattr(trainer, "log_every_n_steps", 0), own.param_groups[0]["step"] + 1
        if optimizer is own and own.stats_every is None and every and step % every == 0:
            own.request_stats()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        own = _optimizer(trainer)
        if own.last_stats and own.last_stats is not self._logged:
            self._logged = own.last_stats
            for logger in trainer.loggers:
                logger.log_metrics(own.last_stats.flatten(), own.param_groups[0]["step"] - 1)


def _optimizer(trainer: Trainer) -> SlabAdamW:
    found = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, SlabAdamW)]
    if len(found) != 1:
        raise TypeError(f"configure_optimizers gave {len(found)} SlabAdamW; there must be one")
    return found[0]
