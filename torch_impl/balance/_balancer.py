"""The balancer: its state, and the micro-batches of the step in progress."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from torch_impl.balance._parameters import Columns, Parameters
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._step import Gathered, Losses, Step
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Recipe,
    checked_step,
    initial_state,
    state_from_dict,
    state_to_dict,
)


class Balancer(Recipe):
    """Gives each loss a weight, and combines the weighted gradients into one.

    Example:
        >>> from torch_impl.balance import LossTerm
        >>> x = torch.zeros(2, requires_grad=True)
        >>> balancer = Balancer([LossTerm("fit", main=True), LossTerm("side")], combiner="protect_main")
        >>> report = balancer.backward({"fit": x[0], "side": x[1] - 5 * x[0]}, [x], step=0)
        >>> x.grad, report.projections["side"].projected
        (tensor([1., 1.]), True)
    """

    _saved: BalancerState | None = None
    _pending: Gathered | None = None
    _failed = False

    @overload
    def backward(
        self,
        losses: Losses,
        model: Parameters,
        *,
        step: int,
        last: Literal[True] = True,
        **options: Any,
    ) -> BalanceReport: ...
    @overload
    def backward(
        self, losses: Losses, model: Parameters, *, step: int, last: bool, **options: Any
    ) -> BalanceReport | None: ...
    def backward(  # type: ignore[misc]
        self,
        losses: Losses,
        model: Parameters,
        *,
        step: int,
        last: bool = True,
        scaler: torch.amp.GradScaler | None = None,
        group: "dist.ProcessGroup | None" = None,
        shared: Parameters | None = None,
        diagnostics: bool = False,
    ) -> BalanceReport | None:
        """Add the balanced gradient into `.grad`. An error leaves `.grad` and the state as they were.

        Args:
            losses: A scalar for each active term. Micro-batches add, and ranks average.
            model: A module, or its parameters. Under FSDP2, the module.
            step: The optimizer step, the same for all its micro-batches.
            last: If false, only accumulate, and return None.
            scaler: The losses come unscaled, and `.grad` is left scaled. A gradient that overflows
                reaches `.grad`, and the state skips the step.
            group: The ranks to average over. By default a DDP model's own, or else all processes.
            shared: The modules or parameters that the weighting and the combiner look at. The others
                get the weighted sum.
            diagnostics: Report gradient norms and cosines. A step's first micro-batch decides.
        """
        number, columns = checked_step(step), Columns(model, shared)
        ranks = Ranks(model, group, columns.device)
        earlier = self._earlier(number, columns)
        try:
            work = Step(self, self._state, number, losses, columns, ranks, scaler)
            due = diagnostics or self.diagnostics_due(number)
            gathered = work.gather(earlier, last=last, diagnostics=due)
            outcome = work.resolve(gathered) if last else None
        except (TypeError, ValueError) as error:
            if earlier:
                error.add_note("The step's earlier micro-batches still wait; discard() drops them.")
            self._failed = True
            raise
        self._pending, self._failed = None if last else gathered, False
        if outcome is None:
            return None
        columns.add_to_grads(outcome.gradient, outcome.reached)
        self._saved = outcome.state
        return outcome.report

    @torch.enable_grad()
    def inspect(
        self,
        losses: Losses,
        model: Parameters,
        *,
        step: int,
        group: "dist.ProcessGroup | None" = None,
        shared: Parameters | None = None,
    ) -> BalanceReport:
        """The report that `backward` would give, with diagnostics. It changes nothing."""
        columns = Columns(model, shared)
        ranks = Ranks(model, group, columns.device)
        work = Step(self, self._state, checked_step(step), losses, columns, ranks)
        return work.resolve(work.gather(None, last=True, diagnostics=True, keep_graph=True)).report

    def discard(self) -> None:
        """Forget the micro-batches of an unfinished step, as `zero_grad` does for a plain loop."""
        self._pending = None

    def state_dict(self) -> dict[str, Any]:
        """The state after the last whole step, in JSON's types. The JAX side reads it too."""
        return state_to_dict(self._state, self.terms, self.weighting)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._saved = state_from_dict(state_dict, self.terms, self.weighting)
        self.discard()

    @property
    def _state(self) -> BalancerState:
        return self._saved or initial_state(len(self.terms))

    def _earlier(self, step: int, columns: Columns) -> Gathered | None:
        pending = self._pending
        if pending is None or (self._failed and pending.step != step):  # the caller has moved on
            return None
        if pending.step != step:
            raise ValueError(
                f"step is {step}, but step {pending.step} still has micro-batches waiting; "
                "end it with last=True, or call discard()"
            )
        if not pending.columns.same_as(columns):
            raise ValueError("model or shared differs from the step's earlier micro-batches")
        return pending
