"""The balancer: its state, and the micro-batches of the step in progress."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._features import Features, checked_features
from torch_impl.balance._objective import Losses
from torch_impl.balance._parameters import ParameterLayout, Parameters
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._step import Accumulated, Request, Step
from twinspec.balance import (
    BalancerBase,
    BalanceReport,
    BalancerState,
    LossTerm,
    Weighting,
    WeightingInputs,
    check_shared_or_features,
    checked_step,
    initial_state,
    state_from_dict,
    state_to_dict,
)


class Balancer(BalancerBase):
    """Weights several losses, and combines their weighted gradients into one.

    Call `backward` in place of `loss.backward()`. Over the `m` active terms, it computes:

        g_i      = gradient of (loss_i / scale_i)
        w        = weighting(base weights, losses, gradients)
        gradient = combiner(w_1 * g_1, ..., w_m * g_m)

    Any weighting works with any combiner. A step takes one backward pass for each active term. With the
    combiner `sum` it takes only one, unless the weighting needs the gradients, or needs the step's
    losses while micro-batches are still to come.

    Args:
        terms: The losses, with distinct names.
        weighting: A name from `WEIGHTINGS`, which gives that weighting's defaults; settings such as
            `Annealing(every=5)`; or a function, as `CustomWeighting` takes one.
        combiner: A name from `COMBINERS`, or a function. That gets the `[m, m]` Gram matrix of the `m`
            active terms' weighted gradients, and returns a coefficient for each of them.
        seed: Together with the step, it determines every random draw.
        diagnostics_every: Report gradient norms and cosines at each step that is a multiple of this,
            even if the weighting and the combiner do not need them.

    Raises:
        ValueError: If a name is unknown, or if the method needs a main term and there is none.

    Examples:
        The auxiliary gradient is `[-5, 1]`, and `protect_main` removes its part against `[1, 0]`.

        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> balancer = Balancer([LossTerm("fit", main=True), LossTerm("aux")], combiner="protect_main")
        >>> x = torch.zeros(2, requires_grad=True)
        >>> losses = {"fit": x[0], "aux": x[1] - 5 * x[0]}
        >>> balancer.inspect(losses, [x], step=0).projections["aux"].projected, x.grad
        (True, None)
        >>> report = balancer.backward(losses, [x], step=0)
        >>> x.grad
        tensor([1., 1.])

        Save the state with each checkpoint, and load it to resume.

        >>> saved = balancer.state_dict()
        >>> resumed = Balancer(balancer.terms, combiner="protect_main")
        >>> resumed.load_state_dict(saved)
        >>> resumed.state_dict()["calls"]
        1
    """

    _saved: BalancerState | None = None
    _pending: Accumulated | None = None
    _failed = False
    _checked: tuple[list[int], frozenset[str]] = [], frozenset()

    def __init__(
        self,
        terms: Iterable[LossTerm],
        weighting: str | Weighting | Callable[[WeightingInputs], Any] = "fixed",
        combiner: str | Callable[[Float[Tensor, "m m"]], Any] = "sum",
        seed: int = 0,
        *,
        diagnostics_every: int | None = None,
    ) -> None:
        super().__init__(terms, weighting, combiner, seed, diagnostics_every)

    @overload
    def backward(
        self,
        losses: Losses,
        model: Parameters,
        *,
        step: int,
        last: Literal[True] = True,
        scaler: torch.amp.GradScaler | None = None,
        group: "dist.ProcessGroup | None" = None,
        shared: Parameters | None = None,
        diagnostics: bool = False,
        update: bool = True,
        features: Features | None = None,
        leave_out: Parameters = (),
    ) -> BalanceReport: ...
    @overload
    def backward(
        self,
        losses: Losses,
        model: Parameters,
        *,
        step: int,
        last: bool,
        scaler: torch.amp.GradScaler | None = None,
        group: "dist.ProcessGroup | None" = None,
        shared: Parameters | None = None,
        diagnostics: bool = False,
        update: bool = True,
        features: Features | None = None,
        leave_out: Parameters = (),
    ) -> BalanceReport | None: ...
    def backward(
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
        leave_out: Parameters = (),
    ) -> BalanceReport | None:
        """Adds the balanced gradient to the parameters' `.grad`, and updates the balancer's state.

        Args:
            losses: A scalar for each active term, by name, or None if this batch has no labels for it.
                A plain number counts as a constant. Before any weighting, each loss is summed over the
                micro-batches, and averaged over the ranks that have it.
            model: A module, its parameters, or a list of modules and tensors. Only these get a
                gradient. Under DDP or FSDP2, pass the wrapped module.
            step: The optimizer step, from 0. It is the same for all micro-batches of a step.
            last: Whether this is the step's last micro-batch. If not, the balancer only accumulates.
            scaler: The gradient scaler, for float16. Pass the losses unscaled; `.grad` is left scaled.
                A gradient that overflows reaches `.grad`, and the balancer's state skips the step.
            group: The process group to average over. By default it is a DDP model's own, or else all
                processes.
            shared: The modules or parameters at which the gradients are compared and combined. The
                others get the weighted sum. By default all are shared.
            diagnostics: Report gradient norms and cosines. A step's first micro-batch decides.
            update: If False, use the weights of the last update, or the base weights before any, and
                keep the state. A closure that is evaluated many times then sees one objective.
            features: The output tensors of a trunk that the losses share. The gradients are compared
                and combined there, the trunk is differentiated once, and the heads get the weighted
                sum. It cannot be used with `shared` or FSDP2.
            leave_out: Modules or parameters that the losses use, and that are meant to get no gradient,
                such as a GAN's other network. Any other one that is not in `model` raises.

        Returns:
            The step's report, or None if `last` is False.

        Raises:
            ValueError: If a loss is unknown or is not a scalar, if an active loss is missing or not
                finite, or if a gradient is not finite and there is no `scaler`. `.grad`, the state and
                any earlier micro-batches are left as they were.

        References:
            For `features`: Sener and Koltun, [Multi-Task Learning as Multi-Objective
            Optimization](https://arxiv.org/abs/1810.04650), 2018
        """
        request = _request(model, step, update, group, shared, features, scaler)
        earlier = self._earlier(request)
        try:
            balanced_step = Step(self, self._state, losses, request)
            self._check_parameters(balanced_step.objective.losses, request, leave_out)
            due = diagnostics or self.diagnostics_due(request.step)
            accumulated = balanced_step.accumulate(earlier, last=last, diagnostics=due)
            outcome = balanced_step.resolve(accumulated) if last else None
        except (TypeError, ValueError) as error:
            if earlier:
                error.add_note(
                    "The step's earlier micro-batches are still pending; discard() drops them."
                )
            self._failed = True
            raise
        self._pending, self._failed = None if last else accumulated, False
        if outcome is None:
            return None
        request.layout.add_to_grads(*outcome.gradient)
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
        """Computes a step's report without changing `.grad` or the state, and keeps the graph.

        Args:
            losses: A scalar for each active term, by name. Pending micro-batches are not included.
            model: A module, its parameters, or a list of modules and tensors.
            step: The optimizer step.
            group: The process group to average over, as in `backward`.
            shared: The modules or parameters at which the gradients are compared.
            update: If False, report the weights of the last update.
            features: The outputs of a shared trunk, at which the gradients are compared instead.

        Returns:
            The report that `backward` would give with `diagnostics=True`.
        """
        request = _request(model, step, update, group, shared, features, None)
        balanced_step = Step(self, self._state, losses, request)
        accumulated = balanced_step.accumulate(None, last=True, diagnostics=True, keep_graph=True)
        return balanced_step.resolve(accumulated).report

    def discard(self) -> None:
        """Drops the micro-batches of an unfinished step, as `zero_grad` does in a plain loop.

        Examples:
            >>> import torch
            >>> from torch_impl.balance import Balancer, LossTerm
            >>> balancer, x = Balancer([LossTerm("fit")]), torch.ones((), requires_grad=True)
            >>> balancer.backward({"fit": 100 * x}, [x], step=0, last=False)
            >>> balancer.discard()
            >>> balancer.backward({"fit": 2 * x}, [x], step=0).raw
            {'fit': 2.0}
        """
        self._pending = None

    def state_dict(self) -> dict[str, Any]:
        """Exports the state after the last complete step.

        Returns:
            A dictionary of JSON's types, with the numbers of each term under its name. The JAX
            balancer can load it too.
        """
        return state_to_dict(self._state, self.terms, self.weighting)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a saved state, and drops any pending micro-batches.

        Args:
            state_dict: What `state_dict` returned, in torch or in JAX. The terms may be in another order.

        Raises:
            ValueError: If it is from other terms, another weighting or a newer format, or is damaged.
        """
        self._saved = state_from_dict(state_dict, self.terms, self.weighting)
        self.discard()

    @property
    def _state(self) -> BalancerState:
        return self._saved or initial_state(len(self.terms), self.weighting)

    def _check_parameters(self, losses: Losses, request: Request, leave_out: Parameters) -> None:
        """Walking the graph is slow, so it is done again only for other losses or parameters."""
        roots = {n: x for n, x in losses.items() if isinstance(x, Tensor) and x.requires_grad}
        params, names = list(map(id, request.layout.params)), frozenset(roots)
        checked = self._checked[1] if self._checked[0] == params else frozenset()
        if not (names <= checked or request.layout.sharded):  # FSDP2 differentiates copies
            request.layout.check_covers(roots, leave_out)
            self._checked = params, checked | names

    def _earlier(self, request: Request) -> Accumulated | None:
        if self._pending is None:
            return None
        pending = self._pending.request
        if pending.step != request.step:
            if self._failed:  # The caller has skipped the step that failed.
                return None
            raise ValueError(
                f"step is {request.step}, but step {pending.step} still has micro-batches pending; "
                "end it with last=True, or call discard()"
            )
        if not pending.layout.same_as(request.layout):
            raise ValueError("model or shared differs from the step's earlier micro-batches")
        if (pending.update, pending.features is None) != (request.update, request.features is None):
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
    check_shared_or_features(shared, features)
    layout = ParameterLayout(model, shared)
    return Request(
        checked_step(step),
        bool(update),
        layout,
        Ranks(model, group, layout.device),
        None if features is None else checked_features(features, layout),
        scaler if scaler is not None and scaler.is_enabled() else None,
    )
