"""A pretrained model with memory stores attached."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from jaxtyping import Int, Shaped
from torch import Tensor, nn

from torch_impl._sums import wide_dtype
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._memory import files, weights
from torch_impl.hf._memory.contents import Memory
from torch_impl.hf._memory.loss import training_loss
from torch_impl.hf._memory.meaning import MeaningStores
from torch_impl.hf._memory.passes import DecoderCall, SourceBatch
from torch_impl.hf._memory.phrase import PhraseStores
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import Arrays
from torch_impl.hf._spreading import PREPARED


class MemoryModel(nn.Module):
    """A pretrained model with memory stores attached, as `attach_memory` returns it.

    The module holds the trainable weights of the stores. What has been written is a separate
    `Memory`, which each call takes as an argument. Any attribute that this class lacks, such as
    `config`, is looked up on the base model. `state_dict()` omits the pretrained weights that were
    never trainable or loaded.

    Args:
        base: The pretrained model, or peft's wrapper of one.
        settings: Which stores to attach, and their sizes.

    Attributes:
        stores: An `nn.ModuleDict` with the stores' weights.
        loss_parts: The detached terms of the latest loss: "supervised" and each auxiliary loss, with
            the counts "supervised_tokens" and "tokens".

    Examples:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import MemoryModel, attach_memory
        >>> base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
        >>> model = attach_memory(base.requires_grad_(False), recall="phrase")

        To train, pass the source with the batch, so that the gradient flows through the write:

        >>> source, ids = torch.tensor([[7, 1, 27, 2]]), torch.tensor([[7, 1, 27]])
        >>> model(ids, labels=torch.tensor([[-100, -100, 27]]), source_ids=source).loss.backward()
        >>> list(model.loss_parts)
        ['supervised', 'write_read', 'reader', 'supervised_tokens', 'tokens']

        Save the trained weights, load them, and generate from a memory:

        >>> model.save_pretrained("trained")
        >>> model = MemoryModel.from_pretrained(base, "trained")
        >>> model.generate(ids[:, :2], memory=model.write(source), max_new_tokens=3).shape
        torch.Size([1, 5])
    """

    accepts_loss_kwargs = True
    """Makes the Trainer pass `num_items_in_batch` to `forward`."""
    loss_type = "ForCausalLM"
    """Makes the Trainer count the labels after shifting them."""

    def __init__(self, base: Any, settings: AttachSettings) -> None:
        super().__init__()
        if isinstance(base, MemoryModel):
            raise TypeError("model already has a memory")
        if getattr(getattr(base, "active_peft_config", None), "is_prompt_learning", False):
            raise TypeError(
                "the memory does not work with prompt or prefix tuning; use LoRA or a similar adapter"
            )
        layout = ModelLayout(base)
        self.base, self.settings, self.training = base, settings, base.training
        self.loss_parts: dict[str, Tensor] = {}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            stores_class = MeaningStores if settings.recall == "meaning" else PhraseStores
            stores = stores_class(layout, settings)
        if layout.device.type != "meta" and any(x.is_meta for x in base.parameters()):
            raise ValueError(
                "model is partly offloaded, and a memory needs all of its weights at hand; "
                "load it with a device_map of GPUs alone"
            )
        self.stores: Any = stores.to(layout.device, wide_dtype(layout.embedding.weight.dtype))
        self._trained = weights.TrainedWeights(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("base", PREPARED) or name.startswith("__"):
                raise
            return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("config", "generation_config"):
            setattr(ModelLayout(self.base).model, name, value)
        elif name != PREPARED:
            super().__setattr__(name, value)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise TypeError(
            "a memory does not support DataParallel; use one GPU, or launch with torchrun"
        )

    def write(
        self,
        source_ids: Int[Tensor, "B T"],
        attention_mask: Shaped[Tensor, "B T"] | None = None,
        memory: Memory | None = None,
    ) -> Memory:
        """Write each row of `source_ids` into a memory of its own.

        A source may have any length: the base model sees it in separate windows of up to 1,024
        tokens. If gradients are enabled, a later loss can backpropagate through the write.

        Args:
            source_ids: The token ids of the sources, `[B, T]`.
            attention_mask: 1 for tokens and 0 for padding, which may be anywhere in a row.
            memory: A memory to add to, with `B` entries or one for all rows. It is not modified.
                The base model sees the new text without the earlier ones.

        Returns:
            A `Memory` with `B` entries.

        Raises:
            ValueError: If an id is outside the vocabulary, or another model wrote `memory`.
        """
        stored = self._write(source_ids, attention_mask, self._checked_stores(memory))
        return Memory(stored, weights.model_name(self), weights.fingerprint(self))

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
        # The Trainer drops the dataset columns that this signature does not name.
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        loss_only: bool = False,
        **inputs: Any,
    ) -> Any:
        """Run the base model while it reads from a memory.

        Args:
            input_ids: The token ids, `[B, T]`.
            attention_mask: A 2D mask over the cached and the new tokens, with 0 for padding.
            labels: Unshifted targets, `[B, T]`, with -100 wherever there is no loss.
            memory: The memory to read, with `B` entries or one for all rows. By default it is empty.
            source_ids: Sources to write first and then read, `[B, S]`, in place of `memory`.
            source_mask: 1 for the tokens of `source_ids`, and 0 for padding.
            num_items_in_batch: The number of labels in the whole optimizer step. The loss is divided
                by it, so that micro-batches add up. By default it is this batch's number.
            position_ids: Passed to the base model. By default they follow `attention_mask`.
            inputs_embeds: Passed to the base model.
            pixel_values: Passed to the base model.
            pixel_attention_mask: Passed to the base model.
            loss_only: Compute the loss without building the logits. This needs `labels` and
                `recall="meaning"`.
            **inputs: Passed to the base model.

        Returns:
            The base model's output. With `labels`, its `loss` includes the weighted auxiliary losses.
            With `loss_only`, its `logits` is None.

        Raises:
            ValueError: If both `memory` and `source_ids` are given, another model wrote `memory`, the
                mask is not 2D, or a row with labels holds packed sequences.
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
            self._trained.record_trainable(self)
        self.loss_parts = {} if labels is None and self.training else self.loss_parts
        if labels is None and num_items_in_batch is not None:
            raise ValueError(
                "the memory's own losses need the labels, which the Trainer withholds for "
                "label_smoothing_factor or compute_loss_func; leave those out"
            )
        if loss_only and (labels is None or self.settings.recall != "meaning"):
            raise ValueError('loss_only needs labels, and recall="meaning"')
        with self._connected(inputs, memory, source_ids, source_mask) as auxiliary:
            output = self._run(inputs, loss_only)
        if labels is not None:
            output["loss"], self.loss_parts = training_loss(
                output.get("loss"),
                inputs,
                auxiliary,
                num_items_in_batch=num_items_in_batch,
                weight=self.settings.loss_weight,
                image_token=ModelLayout(self.base).image_token,
            )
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
        """Generate with the base model's `generate` while it reads from a memory.

        Args:
            inputs: The token ids of the prompts, `[B, T]`.
            generation_config: Passed to the base model's `generate`.
            memory: The memory to read, with `B` entries or one for all rows. By default it is empty.
            source_ids: Sources to write first and then read, `[B, S]`, in place of `memory`.
            source_mask: 1 for the tokens of `source_ids`, and 0 for padding.
            **options: Passed to the base model's `generate`. Static caches are not supported.

        Returns:
            What the base model's `generate` returns: by default, the prompts and their continuations.
        """
        if inputs is not None:
            options["input_ids"] = inputs
        with torch.no_grad(), self._connected(options, memory, source_ids, source_mask):
            return self.base.generate(generation_config=generation_config, **options)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save the weights of the stores, of LoRA, and any others that were trainable or loaded.

        Args:
            folder: Where to write `model.safetensors` and `memory_receipt.json`.

        Raises:
            ValueError: If `folder` holds a whole model, or a frozen weight has changed, as it does
                when LoRA is merged.
        """
        files.save_weights(self, folder)

    @classmethod
    def from_pretrained(cls, base: Any, folder: str | os.PathLike[str]) -> "MemoryModel":
        """Attach saved stores, and any saved LoRA weights, to a freshly loaded base model.

        Args:
            base: The model that the weights were trained on. Saved weights are loaded into it.
            folder: What `save_pretrained` or `Trainer.save_model` wrote, or a Trainer's checkpoint.

        Returns:
            The model with its saved settings, in evaluation mode.

        Raises:
            ValueError: If the files are missing or damaged, or belong to another base model.
        """
        return files.load_weights(cls, base, folder)  # type: ignore[no-any-return]

    def _write(
        self, ids: Tensor, mask: Tensor | None, stored: dict[str, Arrays]
    ) -> dict[str, Arrays]:
        source = SourceBatch(ModelLayout(self.base), ids, mask)
        _check_batch_size(stored, rows := len(source.ids))
        stored = {
            store: {
                name: x.to(source.ids.device).expand(rows, *x.shape[1:])
                for name, x in arrays.items()
            }
            for store, arrays in stored.items()
        }
        return self.stores.write(source, stored)  # type: ignore[no-any-return]

    def _run(self, inputs: dict[str, Any], loss_only: bool) -> Any:
        if not loss_only:
            return self.base(**inputs, return_dict=True)
        with Hooks() as hooks:
            hooks.before(
                ModelLayout(self.base).head, lambda args, kwargs: ((args[0][:, :0],), kwargs)
            )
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
        """Hooks the reads into the base model, and yields the function for the auxiliary losses."""
        if "peft_config" in vars(self):
            raise TypeError(
                "peft has wrapped the memory, and would neither train nor save it; "
                "use attach_memory(get_peft_model(model, config))"
            )
        if memory is not None and ids is not None:
            raise ValueError("both memory and source_ids were given; pass one")
        stored = self._write(ids, mask, {}) if ids is not None else self._checked_stores(memory)
        if (tokens := inputs.get("input_ids", inputs.get("inputs_embeds"))) is not None:
            _check_batch_size(stored, len(tokens))
        with Hooks() as hooks:
            call = DecoderCall(ModelLayout(self.base), hooks, has_labels="labels" in inputs)
            yield self.stores.connect(call, stored)

    def _checked_stores(self, memory: Memory | None) -> dict[str, Arrays]:
        if memory is None:
            return {}
        if not isinstance(memory, Memory):
            raise TypeError(
                f"memory is a {type(memory).__name__}; pass what write or Memory.load returns"
            )
        if not weights.has_fingerprint(self, memory.fingerprint):
            raise ValueError(
                f"the memory was written by another model, or before further training: {memory.model} "
                f"with weights {memory.fingerprint}, and this is {weights.model_name(self)} with weights "
                f"{weights.fingerprint(self)}; load those, or write it again"
            )
        return memory.stores


def _check_batch_size(stored: dict[str, Arrays], rows: int) -> None:
    if counts := {len(x) for arrays in stored.values() for x in arrays.values()} - {1, rows}:
        raise ValueError(
            f"there are {max(counts)} memories for {rows} rows; pass one for each, or one for all"
        )
