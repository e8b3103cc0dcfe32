"""Callbacks for Lightning's Trainer. This module needs the `lightning` extra."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.utils import get_total_norm

from torch_impl.balance import Balancer
from torch_impl.optim import SlabAdamW, StepStats

__all__ = ["BalancerCallback", "SlabStatsCallback"]


class BalancerCallback(Callback):
    """Saves a balancer's state in each Lightning checkpoint, and restores it on resume.

    Use manual optimization, since `Balancer.backward` replaces the backward pass. Resuming from a
    checkpoint without the state gives a warning.

    Args:
        balancer: The balancer whose state is saved.

    Examples:
        >>> import lightning, torch
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> from torch_impl.lightning import BalancerCallback
        >>> balancer = Balancer([LossTerm("fit"), LossTerm("size")], "uncertainty")
        >>> class Module(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer, self.automatic_optimization = torch.nn.Linear(2, 1), False
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        ...
        ...     def training_step(self, batch):
        ...         y, optimizer = self.layer(batch), self.optimizers()
        ...         losses = {"fit": (y - 1).square().mean(), "size": y.square().mean()}
        ...         optimizer.zero_grad()
        ...         balancer.backward(losses, self, step=self.global_step)
        ...         optimizer.step()
        >>> callback = BalancerCallback(balancer)
        >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callback, **quiet)
        >>> trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(3, 2)))
        >>> checkpoint = torch.load(trainer.checkpoint_callback.best_model_path)
        >>> checkpoint["callbacks"][callback.state_key] == balancer.state_dict()
        True
    """

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer

    @property
    def state_key(self) -> str:
        """The key of the state in a checkpoint. It includes the names of the terms."""
        return f"gradtwin balancer of {sorted(term.name for term in self._balancer.terms)}"

    def state_dict(self) -> dict[str, Any]:
        """Return the balancer's state."""
        return self._balancer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the balancer's state."""
        self._balancer.load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Warn if training resumes without the balancer's state."""
        if trainer.global_step and not self._balancer.state_dict()["calls"]:
            warnings.warn(
                f"the checkpoint holds no {self.state_key}, so its weights are not restored",
                stacklevel=1,
            )


class SlabStatsCallback(Callback):
    """Logs a `SlabAdamW`'s statistics to every logger of a Lightning Trainer.

    The values of `StepStats.flatten()` are logged at every `log_every_n_steps`-th step of that
    optimizer. If it has `stats_every`, that chooses the steps instead. `configure_optimizers` must
    return exactly one `SlabAdamW`, and may return other optimizers too.

    Examples:
        >>> import csv, lightning, torch
        >>> from torch_impl.lightning import SlabStatsCallback
        >>> from torch_impl.optim import SlabAdamW
        >>> class Module(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(2, 1)
        ...
        ...     def configure_optimizers(self):
        ...         return SlabAdamW(self)
        ...
        ...     def training_step(self, batch):
        ...         return self.layer(batch).square().mean()
        >>> trainer = lightning.Trainer(
        ...     accelerator="cpu",
        ...     max_epochs=1,
        ...     log_every_n_steps=2,
        ...     logger=lightning.pytorch.loggers.CSVLogger("logs"),
        ...     callbacks=SlabStatsCallback(),
        ...     enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
        >>> with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        ...     [row["step"] for row in csv.DictReader(file)]  # Lightning counts steps from 0
        ['1', '3']
    """

    _logged: StepStats | None = None
    _unclipped: list[float] | None = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        """Request statistics from the optimizer if this step will be logged."""
        slab_adamw = _find_slab_adamw(trainer)
        every = getattr(trainer, "log_every_n_steps", 0)
        step = slab_adamw.param_groups[0]["step"] + 1
        if (
            optimizer is slab_adamw
            and slab_adamw.stats_every is None
            and every
            and step % every == 0
        ):
            slab_adamw.request_stats()
        own_period = slab_adamw.stats_every
        is_due = (step - 1) % own_period == 0 if own_period else every and step % every == 0
        if optimizer is slab_adamw and is_due and trainer.gradient_clip_val:  # which comes next
            grads = (
                [p.grad for p in g["params"] if p.grad is not None] for g in optimizer.param_groups
            )
            self._unclipped = [float(get_total_norm(group)) for group in grads]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Send any new statistics to the loggers."""
        slab_adamw = _find_slab_adamw(trainer)
        if slab_adamw.last_stats and slab_adamw.last_stats is not self._logged:
            if self._unclipped:
                slab_adamw.last_stats = slab_adamw.last_stats.with_grad_norms(self._unclipped)
            self._logged, self._unclipped = slab_adamw.last_stats, None
            for logger in trainer.loggers:
                logger.log_metrics(
                    slab_adamw.last_stats.flatten(), slab_adamw.param_groups[0]["step"] - 1
                )


def _find_slab_adamw(trainer: Trainer) -> SlabAdamW:
    matches = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, SlabAdamW)]
    if len(matches) != 1:
        raise TypeError(f"configure_optimizers gave {len(matches)} SlabAdamW; there must be one")
    return matches[0]
