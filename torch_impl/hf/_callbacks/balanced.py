"""A `transformers.Trainer` with a balancer in place of its backward pass."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import find_batch_size
from jaxtyping import Float
from torch import Tensor, nn
from transformers import TrainerCallback

from torch_impl.balance import Balancer, BalanceReport
from torch_impl.balance._objective import if_present
from torch_impl.hf._callbacks.shares import CountItems, Shares, item_counts, item_shares
from torch_impl.hf._spreading import SpreadingTrainer

# Under the callback's class name, the Trainer could try to rebuild the callback without its balancer.
_STATE_KEY = "gradtwin balancer"


class BalancerCallback(TrainerCallback):
    """Saves a balancer's state in each checkpoint's `trainer_state.json`, and restores it on resume.

    `BalancedTrainer` adds this callback itself. Add it to a Trainer whose own `training_step` calls
    `Balancer.backward`. Resuming from a checkpoint without the state gives a warning. A second
    `train()` that does not resume resets the balancer to its state before the first.

    Args:
        balancer: The balancer whose state is saved.

    Examples:
        >>> import torch
        >>> from transformers import Trainer, TrainingArguments
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> from torch_impl.hf import BalancerCallback
        >>> balancer = Balancer([LossTerm("fit"), LossTerm("size")], "uncertainty")
        >>> class OwnTrainer(Trainer):
        ...     def training_step(self, model, inputs, num_items_in_batch=None):
        ...         y = model(**inputs)
        ...         losses = {"fit": (y - 1).square().mean(), "size": y.square().mean()}
        ...         report = balancer.backward(losses, model, step=self.state.global_step)
        ...         return torch.tensor(report.total)
        >>> args = TrainingArguments("run", max_steps=2, disable_tqdm=True, use_cpu=True)
        >>> model, rows = torch.nn.Linear(2, 1), [{"input": torch.ones(2)}] * 8
        >>> trainer = OwnTrainer(model, args, None, rows, callbacks=[BalancerCallback(balancer)])
        >>> _ = trainer.train()
        {'train_runtime': ...}
        >>> balancer.state_dict() in trainer.state.stateful_callbacks.values()
        True
    """

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._initial_state: dict[str, Any] | None = None
        self._key = f"{_STATE_KEY} of {sorted(term.name for term in balancer.terms)}"

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Restore the balancer from the checkpoint, or reset it for a new run."""
        self._initial_state = self._initial_state or self._balancer.state_dict()
        self._balancer.discard()
        if self._key in state.stateful_callbacks:
            self._balancer.load_state_dict(state.stateful_callbacks[self._key])
        elif not state.global_step:
            # A second `train()`, such as the next trial of a hyperparameter search, starts afresh.
            self._balancer.load_state_dict(self._initial_state)
        else:
            warnings.warn(
                f"the checkpoint holds no {self._key}, so its weights are not restored",
                stacklevel=1,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Copy the balancer's state into the Trainer's, which each checkpoint saves."""
        state.stateful_callbacks[self._key] = self._balancer.state_dict()


class BalancedTrainer(SpreadingTrainer):
    """A `transformers.Trainer` that computes the gradient of several losses with a `Balancer`.

    Each training log also holds the latest step's `loss/NAME` and `weight/NAME` for every term with
    a nonzero weight. Checkpoints hold the balancer's state. The evaluation loss ignores schedules
    and adaptive weights, so that it is comparable between steps:

        eval_loss = sum(term.weight * loss / term.scale)

    There each loss is a mean over all the dataset's items that have it.

    Args:
        *args: Passed to `transformers.Trainer`.
        balancer: Weights the losses and combines their gradients.
        compute_losses: A function of the model's outputs and inputs that returns each term's mean
            over the batch, by name, or None if the batch has no labels for it. By default, the
            model's outputs with the terms' names are used.
        features: A function of the model's outputs that returns the outputs of the shared trunk. The
            gradients are then combined there, and the trunk needs one backward pass.
        shared: The modules or parameters whose gradients are balanced, as in `Balancer.backward`.
        count_items: A function of the inputs that returns how many items the losses are means over,
            as one number or by term. Micro-batches and ranks are weighted by it. By default that is
            the labelled tokens for a model's own `loss`, and otherwise the examples.
        **options: Passed to `transformers.Trainer`.

    Attributes:
        last_report: The `BalanceReport` of the latest optimizer step, or None before the first.

    Raises:
        ValueError: With DeepSpeed, FSDP, `compute_loss_func` or label smoothing, or
            with both `torch_compile` and `features`.

    Examples:
        >>> import torch
        >>> from transformers import TrainingArguments
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> from torch_impl.hf import BalancedTrainer
        >>> def losses(y, inputs):
        ...     return {"fit": (y - 1).square().mean(), "size": y.square().mean()}
        >>> trainer = BalancedTrainer(
        ...     torch.nn.Linear(2, 1),
        ...     TrainingArguments("run", max_steps=2, disable_tqdm=True, use_cpu=True),
        ...     train_dataset=[{"input": torch.ones(2)}] * 8,
        ...     balancer=Balancer([LossTerm("fit"), LossTerm("size", weight=0.5)], combiner="pcgrad"),
        ...     compute_losses=losses,
        ... )
        >>> _ = trainer.train()
        {'train_runtime': ...}
        >>> trainer.last_report.weights
        {'fit': 1.0, 'size': 0.5}
    """

    def __init__(
        self,
        *args: Any,
        balancer: Balancer,
        compute_losses: Callable[[Any, Mapping[str, Any]], Mapping[str, Any]] | None = None,
        features: Callable[[Any], Any] | None = None,
        shared: Any = None,
        count_items: CountItems | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        unsupported = {
            "compute_loss_func": self.compute_loss_func,
            "label_smoothing_factor": self.args.label_smoothing_factor,
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "torch_compile together with features": features and self.args.torch_compile,
        }
        if used := [name for name, is_used in unsupported.items() if is_used]:
            raise ValueError(f"BalancedTrainer does not work with {used[0]}")
        self.balancer, self.can_return_loss = balancer, True
        self._compute_losses, self._features = compute_losses, features
        # An iterator, such as `parameters()`, would be exhausted by the first step.
        self._shared = list(shared) if hasattr(shared, "__next__") else shared
        self._count_items, self._shares = count_items, Shares()
        self.last_report: BalanceReport | None = None
        self._eval_sums: list[Float[Tensor, "2 terms"]] | None = None
        self.add_callback(BalancerCallback(balancer))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Return a step's micro-batches, and note each one's share of the step."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        names = [term.name for term in self.balancer.terms if term.weight]
        self._shares = item_shares(
            batches, names, self._count_items, self, own_loss=not self._compute_losses
        )
        return batches, None

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Run a micro-batch through the balancer. The last of a step returns the total loss."""
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # for schedule-free optimizers
        with self.compute_loss_context_manager():
            losses, outputs = self._forward(model, self._prepare_inputs(inputs))
        report = self.balancer.backward(
            self._shares.apply(losses, inputs),
            model,
            step=self.state.global_step,
            last=self.accelerator.sync_gradients,
            scaler=self.accelerator.scaler,
            shared=self._shared,
            features=self._features(outputs) if self._features else None,
        )
        self.last_report = report or self.last_report
        return torch.tensor(report.total if report else 0.0, device=self.args.device)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Return the evaluation loss, which uses the terms' fixed weights and scales."""
        losses, outputs = self._forward(model, inputs)
        terms = [term for term in self.balancer.terms if term.weight]
        names, zero = [term.name for term in terms], torch.zeros((), device=self.args.device)
        given = item_counts(
            inputs, names, self._count_items, self.model, own_loss=not self._compute_losses
        )
        counts = [
            count * (losses.get(x) is not None) for x, count in zip(names, given, strict=True)
        ]
        parts = torch.stack(
            [
                zero + term.weight / term.scale * losses[term.name] if count else zero
                for term, count in zip(terms, counts, strict=True)
            ]
        )
        if self._eval_sums is not None:
            # One row for each example, so that those which only fill a rank's last batch are dropped.
            size, weights = find_batch_size(inputs) or 1, parts.new_tensor(counts)
            rows = torch.stack([parts * weights, weights]).repeat(size, 1, 1) / size
            self._eval_sums.append(self.accelerator.gather_for_metrics(rows).sum(0).cpu())
        return (parts.sum(), outputs) if return_outputs else parts.sum()

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        """Evaluate, and take each term's mean over its own items rather than over batches."""
        sums = self._eval_sums = []
        try:
            output: Any = super().evaluation_loop(*args, **options)
        finally:
            self._eval_sums = None
        if sums:
            totals, counts = torch.stack(sums).double().sum(0)
            name = f"{options.get('metric_key_prefix', 'eval')}_loss"
            output.metrics[name] = (totals / counts)[counts > 0].sum().item()
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add each term's loss and weight to a training log."""
        if "loss" in logs and (report := self.last_report):
            for name in (name for name, weight in report.weights.items() if weight):
                logs |= {f"loss/{name}": report.raw[name], f"weight/{name}": report.weights[name]}
        super().log(logs, start_time)

    def _forward(self, model: nn.Module, inputs: Any) -> tuple[Mapping[str, Any], Any]:
        if not self._features:
            return self._losses(outputs := model(**inputs), inputs), outputs
        # DDP and accelerate's autocast wrapper return copies of the outputs, which the losses do not
        # depend on. So call the bare module; the balancer averages the gradients over the ranks.
        module = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        with self.accelerator.autocast():
            outputs = module(**inputs)
            return self._losses(outputs, inputs), outputs

    def _losses(self, outputs: Any, inputs: Any) -> Mapping[str, Any]:
        if self._compute_losses:
            return {k: if_present(x) for k, x in self._compute_losses(outputs, inputs).items()}
        if not isinstance(outputs, Mapping):
            raise TypeError(
                f"the model returned a {type(outputs).__name__}; return a dictionary that holds "
                "each term's loss, or pass compute_losses"
            )
        # A `ModelOutput` has no key for a field of None. In transformers' own, it was not asked for.
        is_stock = type(outputs).__module__.startswith("transformers.")
        fields = {} if is_stock else getattr(outputs, "__dataclass_fields__", {})
        known = {*outputs, *fields.keys() - {"loss"}}
        names = [term.name for term in self.balancer.terms if term.name in known]
        return {name: if_present(outputs.get(name)) for name in names}
