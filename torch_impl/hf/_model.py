"""A pretrained model with memory stores attached."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn

from torch_impl.hf import _files, _weights
from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._meaning import MeaningStores
from torch_impl.hf._memory import Memory
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._phrase import PhraseStores
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import Arrays, AuxiliaryLosses, Supervision
from torch_impl.memory import joint_loss, prompt_mask
from twinspec.distill import NO_LABEL
from twinspec.memory import LOSS_WEIGHT


def attach_memory(
    model: Any,
    stores: Sequence[str] = ("neural", "slots", "adapter"),
    loss_weight: float = LOSS_WEIGHT,
    **options: Any,
) -> "MemoryModel":
    """Give a causal or vision-language model a memory. Its logits stay as they are until it is trained.

    Args:
        model: From `transformers`, or peft's wrapper of one. It is shared, not copied, and not frozen.
        stores: Which to attach.
        loss_weight: Of the memory's own losses, beside the supervised one.
        options: The others that `AttachSettings` lists, such as `recall="meaning"`.
    """
    return MemoryModel(model, AttachSettings(stores=stores, loss_weight=loss_weight, **options))


class MemoryModel(nn.Module):
    """What `attach_memory` returns. An attribute that it lacks, such as `config`, is the base model's.

    Attributes:
        loss_parts: The latest loss's terms, without gradient, and its token counts.
    """

    # These make the Trainer count a step's shifted labels, and pass the count to `forward`.
    accepts_loss_kwargs, loss_type = True, "ForCausalLM"

    def __init__(self, base: Any, settings: AttachSettings) -> None:
        super().__init__()
        if isinstance(base, MemoryModel):
            raise TypeError("model already has a memory")
        if getattr(getattr(base, "active_peft_config", None), "is_prompt_learning", False):
            raise TypeError(
                "the memory does not work with prompt or prefix tuning; use LoRA or its kin"
            )
        anatomy = Anatomy(base)
        self.base, self.settings, self.training = base, settings, base.training
        self.loss_parts: dict[str, Tensor] = {}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            kind = MeaningStores if settings.recall == "meaning" else PhraseStores
            stores = kind(anatomy, settings)
        weight = anatomy.embedding.weight
        dtype = torch.promote_types(weight.dtype, torch.float32)
        self.stores: Any = stores.to(weight.device, dtype)
        self._identity = uuid.uuid4()
        self._trained = _weights.TrainedWeights(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base" or name.startswith("__"):
                raise
            return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("config", "generation_config"):
            setattr(Anatomy(self.base).model, name, value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._identity = uuid.uuid4()  # a copy may be trained apart

    def _get_name(self) -> str:
        """By this the Trainer's label smoothing knows to shift the labels."""
        return type(Anatomy(self.base).model).__name__

    def write(
        self,
        source_ids: Int[Tensor, "B T"],
        attention_mask: Shaped[Tensor, "B T"] | None = None,
        memory: Memory | None = None,
    ) -> Memory:
        """A memory of each row, of any length. With gradients on, a loss can train the write.

        Args:
            memory: Go on writing into a copy of this: one for each row, or one for all. The new text is
                read apart from the earlier ones.
        """
        held = self._write(source_ids, attention_mask, self._accepted(memory))
        return Memory(held, _weights.name_of(self), _weights.fingerprint(self), self._identity)

    def forward(
        self,
        input_ids: Int[Tensor, "B T"] | None = None,
        attention_mask: Shaped[Tensor, "B T"] | None = None,
        *,
        labels: Int[Tensor, "B T"] | None = None,
        memory: Memory | None = None,
        source_ids: Int[Tensor, "B S"] | None = None,
        source_mask: Shaped[Tensor, "B S"] | None = None,
        num_items_in_batch: Tensor | float | None = None,
        # The Trainer drops the columns of a data set that are not named here.
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        loss_only: bool = False,
        **inputs: Any,
    ) -> Any:
        """The base model's output. With `labels`, its `loss` is the joint loss.

        Args:
            memory: One for each row, or one for all. By default the memory is empty.
            source_ids: In place of `memory`: texts to write first, as training needs.
            loss_only: With `recall="meaning"` and `labels`, return the loss without the logits,
                which it does not need.
        """
        named = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "labels": labels,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
            "pixel_values": pixel_values,
            "pixel_attention_mask": pixel_attention_mask,
        }
        inputs |= {name: value for name, value in named.items() if value is not None}
        as_tuple = inputs.pop("return_dict", None) is False
        if torch.is_grad_enabled():
            self._trained.note(self)
        self.loss_parts = {} if labels is None and self.training else self.loss_parts
        if labels is None and num_items_in_batch is not None:
            warnings.warn(
                "the memory's own losses are left out, since the Trainer keeps the labels back for "
                "label_smoothing_factor or compute_loss_func",
                stacklevel=1,
            )
        if loss_only and (labels is None or self.settings.recall != "meaning"):
            raise ValueError('loss_only needs labels, and recall="meaning"')
        with self._connected(inputs, memory, source_ids, source_mask) as auxiliary:
            output = self._run(inputs, loss_only)
        if labels is not None:
            output["loss"] = self._loss(output.get("loss"), inputs, auxiliary, num_items_in_batch)
            output = type(output)(**output)  # with the loss first, if the base model had none
        return output.to_tuple() if as_tuple else output

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        *,
        memory: Memory | None = None,
        source_ids: Int[Tensor, "B S"] | None = None,
        source_mask: Shaped[Tensor, "B S"] | None = None,
        **options: Any,
    ) -> Any:
        """The base model's `generate`, with the memory as in `forward`."""
        if inputs is not None:
            options["input_ids"] = inputs
        with torch.no_grad(), self._connected(options, memory, source_ids, source_mask):
            return self.base.generate(generation_config=generation_config, **options)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save the stores' weights and whichever others were trained, with a receipt."""
        _files.save_weights(self, folder)

    @classmethod
    def from_pretrained(cls, base: Any, folder: str | os.PathLike[str]) -> "MemoryModel":
        """Attach what `save_pretrained` or a checkpoint holds, LoRA included, to a freshly loaded model."""
        return _files.load_weights(cls, base, folder)  # type: ignore[no-any-return]

    def _write(
        self, ids: Tensor, mask: Tensor | None, held: dict[str, Arrays]
    ) -> dict[str, Arrays]:
        source = Source(Anatomy(self.base), ids, mask)
        _check_count(held, rows := len(source.ids))
        held = {
            store: {
                name: x.to(source.ids.device).expand(rows, *x.shape[1:])
                for name, x in arrays.items()
            }
            for store, arrays in held.items()
        }
        return self.stores.write(source, held)  # type: ignore[no-any-return]

    def _run(self, inputs: dict[str, Any], loss_only: bool) -> Any:
        if not loss_only:
            return self.base(**inputs, return_dict=True)
        with Hooks() as hooks:
            hooks.before(Anatomy(self.base).head, lambda args, kwargs: ((args[0][:, :0],), kwargs))
            output = self.base(**inputs | {"labels": None}, return_dict=True)
        if output.get("aux_loss") is not None or "shift_labels" in inputs:
            raise ValueError(
                "loss_only gives the labels' NLL alone, so it takes no router loss or shift_labels"
            )
        return replace(output, logits=None)

    @contextlib.contextmanager
    def _connected(
        self, inputs: dict[str, Any], memory: Memory | None, ids: Tensor | None, mask: Tensor | None
    ) -> Iterator[Any]:
        if "peft_config" in vars(self):
            raise TypeError(
                "peft has wrapped the memory, and would neither train nor save it; "
                "use attach_memory(get_peft_model(model, config))"
            )
        if memory is not None and ids is not None:
            raise ValueError("both memory and source_ids were given; pass one")
        held = self._write(ids, mask, {}) if ids is not None else self._accepted(memory)
        if (tokens := inputs.get("input_ids", inputs.get("inputs_embeds"))) is not None:
            _check_count(held, len(tokens))
        with Hooks() as hooks:
            call = Call(Anatomy(self.base), hooks, has_labels="labels" in inputs)
            yield self.stores.connect(call, held)

    def _accepted(self, memory: Memory | None) -> dict[str, Arrays]:
        if memory is None:
            return {}
        if not isinstance(memory, Memory):
            raise TypeError(
                f"memory is a {type(memory).__name__}; pass what write or Memory.load returns"
            )
        if memory.writer != self._identity and memory.fingerprint != (
            own := _weights.fingerprint(self)
        ):
            raise ValueError(
                f"the memory was written by another model: {memory.model} with weights {memory.fingerprint}, "
                f"and this is {_weights.name_of(self)} with weights {own}; load those, or write it again"
            )
        return memory.stores

    def _loss(
        self, mean: Any, inputs: dict[str, Any], auxiliary: AuxiliaryLosses, total: Any
    ) -> Tensor:
        labels, mask = inputs["labels"], inputs.get("attention_mask")
        attended = (
            torch.ones_like(labels) != 0 if mask is None else mask[:, -labels.shape[1] :] != 0
        )
        if (positions := inputs.get("position_ids")) is not None:
            restarts = (positions.diff() < 0) & attended[:, 1:] & attended[:, :-1]
            if restarts.any():
                raise ValueError(
                    "position_ids start again within a row; the memory takes no packed sequences"
                )
        image = torch.zeros_like(attended)
        image_token = Anatomy(self.base).image_token
        if image_token is not None and "input_ids" in inputs:
            image = inputs["input_ids"] == image_token
        answers = (labels != NO_LABEL) & attended
        terms = auxiliary(Supervision(prompt_mask(labels, attended), answers, image, labels))
        without_logits = terms.pop("supervised", None)
        mean = without_logits[0] if mean is None and without_logits is not None else mean
        tokens = (labels[:, 1:] != NO_LABEL).sum(1)
        count = tokens.sum()
        total = torch.as_tensor(count if total is None else total).reshape(()).to(mean)
        mean = torch.where(count > 0, mean, 0)  # not every model divides by the step's count itself
        self.loss_parts = {"supervised": mean.detach()} | {
            name: (x.detach() * tokens).sum() / count.clamp(min=1) for name, x in terms.items()
        }
        self.loss_parts |= {"supervised_tokens": count, "tokens": attended.sum()}
        return joint_loss(
            mean * (count / torch.where(total > 0, total, 1)),
            sum(terms.values(), mean.new_zeros(len(tokens))),
            tokens,
            num_items_in_batch=total,
            weight=self.settings.loss_weight,
        )


def _check_count(held: dict[str, Arrays], rows: int) -> None:
    if counts := {len(x) for arrays in held.values() for x in arrays.values()} - {1, rows}:
        raise ValueError(
            f"there are {max(counts)} memories for {rows} rows; pass one for each, or one for all"
        )
