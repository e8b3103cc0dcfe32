"""Which of a memory model's weights are saved, and the description that goes with them."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Any

import torch

from twinspec.checks import check_format

FORMAT = "gradtwin memory weights"
FORMAT_VERSION = 1

# An entry of `state_dict`, so that the bare file which `Trainer.save_model` writes can be loaded.
DESCRIPTION = "memory_description"

_SAMPLE_SIZE = 1024  # elements of each tensor in a fingerprint


class TrainedWeights:
    """Omits from a model's `state_dict` the pretrained weights that were never trained or loaded."""

    def __init__(self, model: Any) -> None:
        self._names: set[str] = set()
        self._prefix = ""
        self._initial_digests = {_digest([x]) for x in model.base.parameters() if not x.is_meta}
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
                and _digest([x]) not in self._initial_digests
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
    if saved and fingerprint(model, without=saved["saved"]) != saved["untrained_fingerprint"]:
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
    """Hashes a sample of every weight, rounded so that loading in bfloat16 gives the same hash."""
    return _digest(x for name, x in model.named_parameters() if name not in without)


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    samples = (
        x.detach().flatten()[:: x.numel() // _SAMPLE_SIZE + 1].to("cpu", torch.bfloat16)
        for x in tensors
    )
    return hashlib.sha256(b"".join(x.float().numpy().tobytes() for x in samples)).hexdigest()[:16]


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
    return description
