"""Runs a causal model up to its head, so that the logits of all positions never exist at once."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.distill import TeacherTopK
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._layout import ModelLayout, input_device
from torch_impl.hf._logits import fit_logit_transform, is_linear, probe
from torch_impl.hf._top_k import chunked_top_k


def head_input(
    model: Callable[..., Any], head: Any, inputs: Mapping[str, Any]
) -> tuple[Float[Tensor, "B T D"], Any]:
    """Returns the head's input, and the model's output without logits. DDP and peft need that call."""
    captured: list[Tensor] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def intercept(args: Any, kwargs: dict[str, Any]) -> Any:
        captured.append(args[0])
        return (args[0][:, :0], *args[1:]), kwargs

    with Hooks() as hooks:
        hooks.before(head, intercept)
        output = model(**{**inputs, "use_cache": False})
    # Prompt tuning prepends virtual tokens.
    return captured[0][:, -inputs["input_ids"].shape[1] :], output


@torch.no_grad()
def check_documents_are_isolated(model: Any, role: str, rows: int, start: int) -> None:
    """Raises if the second of two packed documents sees the first, whose positions begin at `start`.

    Some attention kernels separate documents only in a single row that begins at position 0.
    """
    positions = torch.tensor(
        [[start, start + 1, start + 2, 0, 1, 2]] * rows, device=input_device(model)
    )

    def second_document(first: list[int]) -> Tensor:
        ids = positions.new_tensor([[*first, 1, 2, 3]] * rows)
        with evaluating(model):
            return model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 3:]  # type: ignore[no-any-return]

    one, other = second_document([3, 1, 2]), second_document([2, 4, 4])
    if (one - other).abs().max() > 4 * torch.finfo(one.dtype).eps * one.abs().max():
        raise ValueError(
            f"the batch packs several documents into a row, but the {role}, a "
            f"{model.config.model_type} model, lets them see each other; give each a row of its own"
        )


@torch.no_grad()
def _auxiliary_weight(model: Any) -> float:
    """The factor on `aux_loss` in the model's own loss. Each family has its own name for that."""
    ids = torch.tensor([[1, 0, 1]], device=input_device(model))
    with evaluating(model):
        output = model(input_ids=ids, labels=ids, use_cache=False)
    if not isinstance(auxiliary := output.get("aux_loss"), Tensor) or not auxiliary:
        return 0.0
    plain = torch.nn.functional.cross_entropy(output.logits[0, -3:-1].float(), ids[0, 1:])
    return (float(output.loss) - float(plain)) / float(auxiliary)


class Student:
    """A model whose logits `bucket_loss` can compute from its last hidden states.

    Raises:
        ValueError: If the head's weight and bias, a scale and a soft cap do not reproduce them.
    """

    def __init__(self, model: Any) -> None:
        self.model, layout = model, ModelLayout(model)
        trace, model_type = probe(layout), layout.config.model_type
        if trace is None or (transform := fit_logit_transform(trace)) is None:
            raise ValueError(
                f"the logits of this {model_type} student cannot be rebuilt from its head: the model "
                "changes them by more than a scale and a soft cap"
            )
        if not is_linear(layout.head, trace):
            raise ValueError(
                f"the logits of this {model_type} student cannot be rebuilt from its head, a "
                f"{type(layout.head).__name__} that is more than a matrix and a bias. With peft, "
                "put the head in modules_to_save, and not in target_modules"
            )
        self.vocabulary, self.logit_transform = trace.logits.shape[-1], transform

    @functools.cached_property
    def auxiliary_weight(self) -> float:
        return _auxiliary_weight(self.model)

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()


class LiveTeacher:
    """Computes a model's top `k` at selected positions, in evaluation mode and without gradients."""

    def __init__(self, model: Any, k: int, temperature: float) -> None:
        self.model, self.k, self.temperature = model, k, temperature
        layout = ModelLayout(model)
        trace = probe(layout)
        self._logit_transform = trace and fit_logit_transform(trace)
        self.vocabulary = len(layout.embedding.weight) if trace is None else trace.logits.shape[-1]

    @torch.no_grad()
    def __call__(
        self, inputs: Mapping[str, Any], selected: Bool[Tensor, "B T-1"]
    ) -> TeacherTopK[Tensor]:
        """Returns one row for each selected position, which describes the next token."""
        device, head = input_device(self.model), self.model.get_output_embeddings()
        inputs = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        with evaluating(self.model):
            if self._logit_transform is None:  # the logits cannot be rebuilt from the head
                states = self.model(**{**inputs, "use_cache": False}).logits
            else:
                states, _ = head_input(self.model, head, inputs)
            transform = self._logit_transform
            rows = chunked_top_k(
                states[:, :-1][selected.to(states.device)],
                lambda chunk: chunk if transform is None else transform(head(chunk)),
                self.vocabulary,
                self.k,
                self.temperature,
            )
        return TeacherTopK(*(x.to(selected.device) for x in rows[:3]))
