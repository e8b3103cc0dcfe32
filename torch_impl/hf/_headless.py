"""Runs a causal model up to its head, so that the logits of all positions never exist at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.distill import TeacherTopK, teacher_top_k
from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._logits import after_head, is_linear, probe

_CPU_BUDGET, _ACCELERATOR_BUDGET = 64 << 20, 512 << 20  # bytes of float32 logits at once


def head_input(
    model: Callable[..., Any], head: Any, inputs: Mapping[str, Any]
) -> Float[Tensor, "B T D"]:
    """The whole model is called, as DDP and peft need, but its head gets no position."""
    seen: list[Tensor] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def intercept(args: Any, kwargs: dict[str, Any]) -> Any:
        seen.append(args[0])
        return (args[0][:, :0], *args[1:]), kwargs

    with Hooks() as hooks:
        hooks.before(head, intercept)
        model(**{**inputs, "use_cache": False})
    # Prompt tuning puts positions of its own in front.
    return seen[0][:, -inputs["input_ids"].shape[1] :]


class Student:
    """A model whose logits `bucket_loss` can work out for itself.

    Raises:
        ValueError: If its head's matrix and bias, a scale and a soft cap do not give them.
    """

    def __init__(self, model: Any) -> None:
        self.model, anatomy = model, Anatomy(model)
        found, kind = probe(anatomy), anatomy.config.model_type
        if found is None or (after := after_head(found)) is None:
            raise ValueError(
                f"the logits of this {kind} student cannot be rebuilt from its head: the model "
                "changes them by more than a scale and a soft cap"
            )
        if not is_linear(anatomy.head, found):
            raise ValueError(
                f"the logits of this {kind} student cannot be rebuilt from its head, a "
                f"{type(anatomy.head).__name__} that is more than a matrix and a bias. With peft, "
                "put the head in modules_to_save, and not in target_modules"
            )
        self.vocabulary, self.after_head = found.logits.shape[-1], after

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()


class LiveTeacher:
    """Gives a model's top `k` at chosen positions. It runs in evaluation mode, with no gradient."""

    def __init__(self, model: Any, k: int, temperature: float) -> None:
        self.model, self.k, self.temperature = model, k, temperature
        anatomy = Anatomy(model)
        found = probe(anatomy)
        self._after_head = found and after_head(found)
        self.vocabulary = len(anatomy.embedding.weight) if found is None else found.logits.shape[-1]

    @torch.no_grad()
    def __call__(
        self, inputs: Mapping[str, Any], wanted: Bool[Tensor, "B T-1"]
    ) -> TeacherTopK[Tensor]:
        """One row for each wanted position, about the token after it."""
        device, head = self.model.device, self.model.get_output_embeddings()
        inputs = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        with evaluating(self.model):
            if self._after_head is None:  # only the model itself can make its logits
                states = self.model(**{**inputs, "use_cache": False}).logits
            else:
                states = head_input(self.model, head, inputs)
            budget = _CPU_BUDGET if states.device.type == "cpu" else _ACCELERATOR_BUDGET
            rows = states[:, :-1][wanted.to(states.device)]
            parts = []
            for chunk in rows.split(max(1, budget // (4 * self.vocabulary))):
                logits = chunk if self._after_head is None else self._after_head(head(chunk))
                parts.append(teacher_top_k(logits, self.k, self.temperature)[:3])
        return TeacherTopK(
            *(torch.cat(part).to(wanted.device) for part in zip(*parts, strict=True))
        )
