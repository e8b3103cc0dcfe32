"""Which of a memory model's weights are saved, and the receipt that goes with them."""

import dataclasses
import hashlib
import os
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from twinspec.checks import check_format
from twinspec.files import read_json, replace_atomically, write_json
from twinspec.memory import AttachSettings

FORMAT = "gradtwin memory weights"
FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"  # the Trainer's name, so a checkpoint is such a folder too
RECEIPT_FILE = "memory_receipt.json"

_SAMPLED = 1024  # numbers from each tensor


class TrainedWeights:
    """Leaves the pretrained weights that were never trained or loaded out of a model's `state_dict`."""

    def __init__(self, model: Any) -> None:
        self._names: set[str] = set()
        self._prefix = ""
        model.register_state_dict_post_hook(_drop_untouched)
        model.register_load_state_dict_pre_hook(_note_loaded)
        model.register_load_state_dict_post_hook(_excuse_untouched)

    def note(self, model: Any) -> None:
        self._names |= {name for name, x in model.named_parameters() if x.requires_grad}

    def left_out(self, model: Any) -> set[str]:
        """Also the second names of tied weights, which safetensors refuses."""
        added = getattr(
            getattr(model.base, "base_model", None), "prefix", None
        )  # peft's, such as lora_
        kept = {
            name
            for name, x in model.named_parameters()
            if x.requires_grad
            or name in self._names
            or not name.startswith("base.")
            or (added and added in name)
        }
        return {name for name, _ in model.named_parameters(remove_duplicate=False)} - kept


def _drop_untouched(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in model._trained.left_out(model):
        state.pop(prefix + name, None)


def _note_loaded(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    model._trained._names |= {name.removeprefix(prefix) for name in state}
    model._trained._prefix = prefix


def _excuse_untouched(model: Any, result: Any) -> None:
    excused = {model._trained._prefix + name for name in model._trained.left_out(model)}
    result.missing_keys[:] = [name for name in result.missing_keys if name not in excused]


def name_of(model: Any) -> str:
    return str(model.config.name_or_path or model.config.model_type)


def fingerprint(model: Any, without: Collection[str] = ()) -> str:
    """Of a sample of every weight, rounded so that loading in bfloat16 leaves it the same."""
    samples = [
        x.detach().flatten()[:: x.numel() // _SAMPLED + 1].to("cpu", torch.bfloat16)
        for name, x in model.named_parameters()
        if name not in without
    ]
    return hashlib.sha256(b"".join(x.float().numpy().tobytes() for x in samples)).hexdigest()[:16]


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    folder = Path(folder)
    if (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a whole model, whose weights would be replaced; use another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with replace_atomically(folder / WEIGHTS_FILE) as partial:
        safetensors.torch.save_file(
            {name: x.contiguous() for name, x in model.state_dict().items()}, partial
        )
    write_receipt(model, folder)


def write_receipt(model: Any, folder: Path, **more: Any) -> None:
    peft = getattr(model.base, "active_peft_config", None)
    receipt = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": name_of(model),
        "model_type": model.config.model_type,
        "settings": dataclasses.asdict(model.settings),
        "peft": peft and peft.to_dict(),
        "peft_name": peft and model.base.active_adapter,
        "untrained_fingerprint": fingerprint(model, without=model.state_dict().keys()),
        "weights_sha256": _sha256(folder / WEIGHTS_FILE),
        "versions": {
            name: metadata.version(name) for name in ("gradtwin", "torch", "transformers")
        },
    }
    write_json(folder / RECEIPT_FILE, receipt | more, default=sorted)  # peft keeps sets


def load(make: Any, base: Any, folder: str | os.PathLike[str]) -> Any:
    folder = Path(folder)
    if not (folder / RECEIPT_FILE).is_file():
        raise ValueError(
            f"{folder} has no {RECEIPT_FILE}, which save_pretrained and MemoryCallback write"
        )
    try:
        return _load(make, base, folder, read_json(folder / RECEIPT_FILE))
    except KeyError as error:
        raise ValueError(f"{folder} cannot be loaded: its receipt lacks {error}") from None
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{folder} cannot be loaded: {error}") from None


def _load(make: Any, base: Any, folder: Path, receipt: Any) -> Any:
    check_format(receipt, FORMAT, FORMAT_VERSION)
    if _sha256(folder / WEIGHTS_FILE) != receipt["weights_sha256"]:
        raise ValueError(
            f"{WEIGHTS_FILE} is damaged, or is not the file that its receipt describes"
        )
    foreign = ValueError(
        f"it was trained on {receipt['model']}, and {name_of(base)} has other weights"
    )
    if base.config.model_type != receipt["model_type"]:
        raise foreign
    if receipt["peft"] and not hasattr(base, "active_peft_config"):
        import peft

        with torch.random.fork_rng([]):
            base = peft.get_peft_model(
                base, peft.get_peft_config(receipt["peft"]), receipt["peft_name"]
            )
    model = make(base, AttachSettings(**receipt["settings"]))
    state = safetensors.torch.load_file(folder / WEIGHTS_FILE)
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    fits = all(name in own and own[name].shape == x.shape for name, x in state.items())
    if not fits or fingerprint(model, without=state.keys()) != receipt["untrained_fingerprint"]:
        raise foreign
    model.load_state_dict(state, strict=False)
    return model.eval()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
