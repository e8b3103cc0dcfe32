"""Collects the statistics of a step that a stock training loop takes, with any optimizer."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from torch_impl.optim._adamw import SlabAdamW
from torch_impl.optim._stats import StatsRecorder
from twinspec.optim import AUTO_RULES, GroupRules, StepStats


class StepWatcher:
    """A `SlabAdamW` measures its own step. Any other's goes in a `StatsRecorder`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, rules: GroupRules | None) -> None:
        self._own = optimizer if isinstance(optimizer, SlabAdamW) else None
        if self._own and rules:
            raise ValueError("rules was given, but a SlabAdamW has its own; pass them to it")
        self._model, self._rules = model, rules or AUTO_RULES
        self.own_period = self._own.stats_every if self._own else None
        self._recorder: StatsRecorder | None = None
        self._previous = self._own.last_stats if self._own else None

    def before_step(self, is_due: bool) -> None:
        if self._own:
            self._previous = self._own.last_stats
            if is_due and self.own_period is None:
                self._own.request_stats()
        elif is_due:  # built anew, since parameters may have been frozen or thawed
            self._recorder = StatsRecorder(self._model, rules=self._rules).__enter__()

    def after_step(self) -> StepStats | None:
        """Returns the statistics, if they were collected since `before_step`."""
        if self._own:
            stats, previous = self._own.last_stats, self._previous
            self._previous = stats
            return None if stats is previous else stats
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            return None
        recorder.__exit__(None)
        return recorder.last_stats

    def with_grad_norms(self, stats: StepStats, norms: Sequence[float]) -> StepStats:
        """Corrects `stats`, in the optimizer's `last_stats` too."""
        stats = stats.with_grad_norms(norms)
        if self._own:
            self._own.last_stats = self._previous = stats
        return stats
