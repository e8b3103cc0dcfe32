"""Callbacks for Lightning's Trainer. This module needs the `lightning` extra."""

import warnings
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.amp.grad_scaler import OptState
from torch.nn.utils import get_total_norm

from torch_impl.balance import Balancer
from torch_impl.optim import SlabAdamW
from torch_impl.optim._watcher import StepWatcher
from twinspec.optim import BY_GROUP_AND_SLAB, GroupRules, checked_kinds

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
    """Logs slab statistics to every logger of a Lightning Trainer.

    The values of `StepStats.flatten()` are logged at every `log_every_n_steps`-th step of the
    optimizer. If it has `stats_every`, that chooses the steps instead. `configure_optimizers` must
    return one optimizer of any kind, or several of which one is a `SlabAdamW`.

    Args:
        by: Which of "group", "slab" and "role" to log. "role" gives totals over all slabs.
        rules: The rules that assign each parameter a slab and a role. A `SlabAdamW` has its own.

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

    def __init__(
        self, *, by: str | Sequence[str] = BY_GROUP_AND_SLAB, rules: GroupRules | None = None
    ) -> None:
        self._by, self._rules = list(checked_kinds(by)), rules
        self._unclipped: list[float] | None = None
        self._step: int | None = None  # the one that is under way
        self._scale = 1.0  # that its gradients still have

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find the optimizer to measure."""
        own = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, SlabAdamW)]
        if len(found := own or trainer.optimizers) != 1:
            raise TypeError(
                f"configure_optimizers gave {len(trainer.optimizers)} optimizers, and {len(own)} of "
                "them are SlabAdamW; give one optimizer, or one SlabAdamW among several"
            )
        self._optimizer, self._watcher = found[0], StepWatcher(pl_module, found[0], self._rules)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        """Start to measure the optimizer's step, if it will be logged."""
        if optimizer is not self._optimizer:
            return
        is_own = isinstance(optimizer, SlabAdamW)
        step = optimizer.param_groups[0]["step"] if is_own else trainer.global_step
        if step == self._step:  # L-BFGS calls its closure, and so this hook, many times in a step
            return
        self._log(trainer)  # with manual optimization, a batch may take several steps
        self._step = step
        every, own_period = getattr(trainer, "log_every_n_steps", 0), self._watcher.own_period
        is_due = step % own_period == 0 if own_period else every and (step + 1) % every == 0
        self._watcher.before_step(bool(is_due))
        self._scale = _pending_scale(trainer, optimizer) if is_due else 1.0
        # Clipping comes next. Only a SlabAdamW reads the gradients after it.
        if is_own and is_due and trainer.gradient_clip_val:
            grads = (
                [p.grad for p in g["params"] if p.grad is not None] for g in optimizer.param_groups
            )
            self._unclipped = [float(get_total_norm(group)) for group in grads]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Send any new statistics to the loggers."""
        self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        if stats := self._watcher.after_step():
            norms = self._unclipped or [x.grad_norm / self._scale for x in stats.groups.values()]
            stats = self._watcher.with_grad_norms(stats, norms)
            for logger in trainer.loggers:
                logger.log_metrics(stats.flatten(by=self._by), self._step)
        self._step = self._unclipped = None


def _pending_scale(trainer: Trainer, optimizer: Any) -> float:
    """Under float16, a fused optimizer unscales the gradients itself, inside its step."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return 1.0
    is_scaled = scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY
    return float(scaler.get_scale()) if is_scaled else 1.0
