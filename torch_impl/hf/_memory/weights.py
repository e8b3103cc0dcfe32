"""Which of a memory model's weights are saved, and the description that goes with them."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_impl.hf._digest import combined, tensor_digest
from twinspec.checks import check_format

FORMAT = "gradtwin memory weights"
FORMAT_VERSION = 1

# An entry of `state_dict`, so that the bare file which `Trainer.save_model` writes can be loaded.
DESCRIPTION = "memory_description"

# What a model was trained with, if its file does not say.
_UNRECORDED_SETTINGS = {"recall": "phrase", "unanswered_weight": 0.0}

_SAMPLE_SIZE = 1024
_SAMPLED_LENGTH = 16  # of a stored fingerprint that covers only a sample of each tensor
_DIGESTS: Any = WeakIdKeyDictionary()


class TrainedWeights:
    """Omits from a model's `state_dict` the pretrained weights that were never trained or loaded."""

    def __init__(self, model: Any) -> None:
        self._names: set[str] = set()
        self._prefix = ""
        self._initial_digests = {_digest(x) for x in model.base.parameters() if not x.is_meta}
        model.register_state_dict_post_hook(_drop_omitted)
        model.register_load_state_dict_pre_hook(_record_loaded)
        model.register_load_state_dict_post_hook(_allow_omitted)

    def record_trainable(self, model: Any) -> None:
        self._names |= {name for name, x in model.named_parameters() if x.requires_grad}

    def check_omitted_unchanged(self, model: Any) -> None:
        omitted = self.omitted(model)
        for name, x in model.named_parameters():
            if (
                name in omitted
                and self._initial_digests
                and _digest(x) not in self._initial_digests
            ):
                raise ValueError(
                    f"{name} is frozen and would not be saved, but has changed since the memory was "
                    "attached; if LoRA was merged into it, save before merging"
                )

    def omitted(self, model: Any) -> set[str]:
        """Returns the omitted names. They include aliases of tied weights, which safetensors rejects."""
        # The names of the weights that peft adds contain a prefix such as `lora_`.
        peft_prefix = getattr(getattr(model.base, "base_model", None), "prefix", None)
        kept = {
            name
            for name, x in model.named_parameters()
            if x.requires_grad
            or name in self._names
            or not name.startswith("base.")
            or (peft_prefix and peft_prefix in name)
        }
        return {name for name, _ in model.named_parameters(remove_duplicate=False)} - kept


def _drop_omitted(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in model._trained.omitted(model):
        state.pop(prefix + name, None)
    text = json.dumps(describe(model), default=sorted)  # peft's config holds sets
    state[prefix + DESCRIPTION] = torch.tensor(list(text.encode()), dtype=torch.uint8)


def _record_loaded(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    saved = (
        read_description(state.pop(prefix + DESCRIPTION)) if prefix + DESCRIPTION in state else None
    )
    names = {name.removeprefix(prefix) for name in state}
    if saved and (recall := saved["settings"]["recall"]) != model.settings.recall:
        raise ValueError(
            f'the weights are of a memory with recall="{recall}", and this model has '
            f'recall="{model.settings.recall}"; pass recall="{recall}" to attach_memory'
        )
    if saved and not has_fingerprint(model, saved["untrained_fingerprint"], without=saved["saved"]):
        raise ValueError(
            f"the weights were trained on {saved['model']}, and {model_name(model)} has other weights"
        )
    model._trained._names |= names
    model._trained._prefix = prefix


def _allow_omitted(model: Any, result: Any) -> None:
    allowed = {model._trained._prefix + name for name in model._trained.omitted(model)}
    result.missing_keys[:] = [name for name in result.missing_keys if name not in allowed]


def model_name(model: Any) -> str:
    return str(model.config.name_or_path or model.config.model_type)


def fingerprint(model: Any, without: Collection[str] = ()) -> str:
    """Hashes every weight."""
    return combined(_digest(x) for name, x in model.named_parameters() if name not in without)


def has_fingerprint(model: Any, stored: str, without: Collection[str] = ()) -> bool:
    if len(stored) != _SAMPLED_LENGTH:
        return stored == fingerprint(model, without)
    samples = (_sample(x) for name, x in model.named_parameters() if name not in without)
    return hashlib.sha256(b"".join(samples)).hexdigest().startswith(stored)


def _digest(tensor: torch.Tensor) -> bytes:
    """It is computed again after a write. The sample shows most of those that torch does not count."""
    writes = 0 if tensor.is_inference() else tensor._version
    state = writes, tensor.data_ptr(), _sample(tensor)
    if _DIGESTS.get(tensor, (None,))[0] != state:
        _DIGESTS[tensor] = state, tensor_digest(tensor)
    digest: bytes = _DIGESTS[tensor][1]
    return digest


def _sample(tensor: torch.Tensor) -> bytes:
    sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE_SIZE + 1]
    return sample.to("cpu", torch.bfloat16).float().numpy().tobytes()


def describe(model: Any) -> dict[str, Any]:
    peft = getattr(model.base, "active_peft_config", None)
    omitted = model._trained.omitted(model)
    saved = [name for name, _ in model.named_parameters() if name not in omitted]
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": model_name(model),
        "model_type": model.config.model_type,
        "settings": dataclasses.asdict(model.settings),
        "peft": peft and peft.to_dict(),
        "peft_name": peft and model.base.active_adapter,
        "saved": saved,
        "untrained_fingerprint": fingerprint(model, without=set(saved)),
    }


def read_description(entry: torch.Tensor) -> dict[str, Any]:
    description: dict[str, Any] = json.loads(bytes(entry.byte().tolist()))
    check_format(description, FORMAT, FORMAT_VERSION)
    description["settings"] = _UNRECORDED_SETTINGS | description["settings"]
    return description
