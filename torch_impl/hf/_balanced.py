"""The stock Trainer with a balancer in place of its backward pass."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from torch_impl.balance import Balancer, BalanceReport

# Not the callback's name, or the Trainer might build a new one, without the balancer.
_STATE_KEY = "gradtwin balancer"


class BalancerCallback(TrainerCallback):
    """Keeps a balancer's state in each checkpoint's `trainer_state.json`, and restores it on a resume.

    `BalancedTrainer` adds one. With a `training_step` of your own, add it yourself.
    """

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._start: dict[str, Any] | None = None
        self._key = f"{_STATE_KEY} of {sorted(term.name for term in balancer.terms)}"

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start = self._start or self._balancer.state_dict()
        self._balancer.discard()
        if self._key in state.stateful_callbacks:
            self._balancer.load_state_dict(state.stateful_callbacks[self._key])
        elif (
            not state.global_step
        ):  # a second `train()`, such as a search's next trial, starts afresh
            self._balancer.load_state_dict(self._start)
        else:
            warnings.warn(
                f"the checkpoint holds no {self._key}, so its weights are not restored",
                stacklevel=1,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[self._key] = self._balancer.state_dict()


class BalancedTrainer(Trainer):
    """A `Trainer` whose gradient is a balancer's. It takes the Trainer's own arguments, and these.

    Each log also holds the last step's `loss/NAME` and `weight/NAME`. `eval_loss` is the sum of the
    normalised losses with their terms' own weights, so that it means the same at every step.

    Args:
        compute_losses: From the model's outputs and its inputs to each term's mean over the batch. By
            default they are the outputs with the terms' names.
        features: From the model's outputs to its trunk's, as `Balancer.backward` takes them.
        shared: As `Balancer.backward` takes it.
    """

    def __init__(
        self,
        *args: Any,
        balancer: Balancer,
        compute_losses: Callable[[Any, Mapping[str, Any]], Mapping[str, Tensor]] | None = None,
        features: Callable[[Any], Any] | None = None,
        shared: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        refused = {
            "compute_loss_func": self.compute_loss_func,
            "label_smoothing_factor": self.args.label_smoothing_factor,
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "DataParallel": self.args.n_gpu > 1,
            "torch_compile beside features": features and self.args.torch_compile,
        }
        if used := [name for name, is_used in refused.items() if is_used]:
            raise ValueError(f"BalancedTrainer does not work with {used[0]}")
        self.balancer, self.can_return_loss = balancer, True
        self._compute_losses, self._features = compute_losses, features
        # An iterator, such as `parameters()`, would be used up by the first step.
        self._shared = list(shared) if hasattr(shared, "__next__") else shared
        self.last_report: BalanceReport | None = None
        self.add_callback(BalancerCallback(balancer))

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # a schedule-free one has two modes
        with self.compute_loss_context_manager():
            losses, outputs = self._forward(model, self._prepare_inputs(inputs))
        count = self.current_gradient_accumulation_steps
        report = self.balancer.backward(
            {name: None if loss is None else loss / count for name, loss in losses.items()},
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
        losses, outputs = self._forward(model, inputs)
        given = [(term, losses.get(term.name)) for term in self.balancer.terms if term.weight]
        loss = sum(term.weight / term.scale * x for term, x in given if x is not None)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and (report := self.last_report):
            for name in (name for name, weight in report.weights.items() if weight):
                logs |= {f"loss/{name}": report.raw[name], f"weight/{name}": report.weights[name]}
        super().log(logs, start_time)

    def _forward(self, model: nn.Module, inputs: Any) -> tuple[Mapping[str, Any], Any]:
        if not self._features:
            return self._losses(outputs := model(**inputs), inputs), outputs
        # DDP and accelerate's autocast return copies, and the heads have used the originals. The
        # balancer averages over the ranks by itself.
        module = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        with self.accelerator.autocast():
            outputs = module(**inputs)
            return self._losses(outputs, inputs), outputs

    def _losses(self, outputs: Any, inputs: Any) -> Mapping[str, Any]:
        if self._compute_losses:
            return self._compute_losses(outputs, inputs)
        if not isinstance(outputs, Mapping):
            raise TypeError(
                f"the model returned a {type(outputs).__name__}; return a dictionary that holds "
                "each term's loss, or pass compute_losses"
            )
        return {term.name: outputs.get(term.name) for term in self.balancer.terms}
