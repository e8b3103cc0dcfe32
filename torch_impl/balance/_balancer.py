"""The balancer: its state, and the micro-batches of the step in progress."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from torch_impl.balance._features import Features, checked_features
from torch_impl.balance._objective import Losses
from torch_impl.balance._parameters import Columns, Parameters
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._step import Gathered, Request, Step
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Recipe,
    check_compared,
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
        update: bool = True,
        features: Features | None = None,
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
            update: If false, use the weights of the last update, or the base weights before any, and
                change no state. A closure that is evaluated many times then sees one objective.
            features: The outputs of a trunk that the losses share. The gradients are compared and
                combined there, the trunk is differentiated once, and the heads get the weighted sum.
        """
        request = _request(model, step, update, group, shared, features, scaler)
        earlier = self._earlier(request)
        try:
            work = Step(self, self._state, losses, request)
            due = diagnostics or self.diagnostics_due(request.step)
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
        request.columns.add_to_grads(*outcome.gradient)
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
        update: bool = True,
        features: Features | None = None,
    ) -> BalanceReport:
        """The report that `backward` would give, with diagnostics. It changes nothing."""
        request = _request(model, step, update, group, shared, features, None)
        work = Step(self, self._state, losses, request)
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
        return self._saved or initial_state(len(self.terms), self.weighting)

    def _earlier(self, request: Request) -> Gathered | None:
        if self._pending is None:
            return None
        began = self._pending.request
        if began.step != request.step:
            if self._failed:  # the caller has moved on
                return None
            raise ValueError(
                f"step is {request.step}, but step {began.step} still has micro-batches waiting; "
                "end it with last=True, or call discard()"
            )
        if not began.columns.same_as(request.columns):
            raise ValueError("model or shared differs from the step's earlier micro-batches")
        if (began.update, began.features is None) != (request.update, request.features is None):
            raise ValueError("update or features differs from the step's earlier micro-batches")
        return self._pending


def _request(
    model: Parameters,
    step: int,
    update: bool,
    group: "dist.ProcessGroup | None",
    shared: Parameters | None,
    features: Features | None,
    scaler: torch.amp.GradScaler | None,
) -> Request:
    check_compared(shared, features)
    columns = Columns(model, shared)
    return Request(
        checked_step(step),
        bool(update),
        columns,
        Ranks(model, group, columns.device),
        None if features is None else checked_features(features, columns),
        scaler if scaler is not None and scaler.is_enabled() else None,
    )
