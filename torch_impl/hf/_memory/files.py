"""Reads and writes an attached memory's files: the trained weights, and written memories."""

import os
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.weights import (
    DESCRIPTION,
    FORMAT,
    FORMAT_VERSION,
    describe,
    model_name,
    read_description,
)
from twinspec.checks import check_format
from twinspec.files import (
    checksum,
    read_json,
    read_sealed,
    replace_atomically,
    write_json,
    write_sealed,
)

WEIGHTS_FILE = "model.safetensors"  # the Trainer's name, so a checkpoint is such a folder too
RECEIPT_FILE = "memory_receipt.json"
_NEXT = "next_weights_sha256"
MEMORY_FORMAT = "gradtwin model memory"
MEMORY_FORMAT_VERSION = 1


def write_memory(path: Path, arrays: dict[str, Tensor], model: str, fingerprint: str) -> None:
    arrays = {name: x.detach().cpu().contiguous().clone() for name, x in arrays.items()}
    header = {"format": MEMORY_FORMAT, "format_version": str(MEMORY_FORMAT_VERSION)}
    header |= {"model": model, "fingerprint": fingerprint}
    write_sealed(path, partial(safetensors.torch.save, arrays), header)


def read_memory(
    path: Path, device: torch.device | str
) -> tuple[dict[str, dict[str, Tensor]], str, str]:
    """Returns the tensors by store and name, and the name and fingerprint of their writer."""
    stores: dict[str, dict[str, Tensor]] = {}
    with read_sealed(path, "pt", MEMORY_FORMAT, MEMORY_FORMAT_VERSION) as (arrays, header):
        for key, x in arrays.items():
            store, _, name = key.partition("/")
            # A copy, since the file may be replaced while the memory is in use.
            stores.setdefault(store, {})[name] = x.to(device, copy=True)
        return stores, header["model"], header["fingerprint"]


def save_weights(model: Any, folder: str | os.PathLike[str]) -> None:
    folder = Path(folder)
    if (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a whole model, whose weights would be replaced; use another folder"
        )
    model._trained.check_omitted_unchanged(model)
    folder.mkdir(parents=True, exist_ok=True)
    with replace_atomically(folder / WEIGHTS_FILE) as temporary:
        safetensors.torch.save_file(
            {name: x.contiguous() for name, x in model.state_dict().items()}, temporary
        )
        # Two files cannot be replaced at once, so meanwhile the receipt holds for either weights.
        if (folder / RECEIPT_FILE).exists():
            with suppress(ValueError):  # a damaged one fits neither anyway
                receipt = read_json(folder / RECEIPT_FILE)
                if (folder / WEIGHTS_FILE).exists() and checksum(
                    folder / WEIGHTS_FILE
                ) == receipt.get(_NEXT):
                    receipt["weights_sha256"] = receipt[_NEXT]
                write_json(folder / RECEIPT_FILE, receipt | {_NEXT: checksum(temporary)})
    write_receipt(model, folder)


def write_receipt(model: Any, folder: Path, **extra: Any) -> None:
    """Writes the model's description, the weights' checksum and the library versions as JSON."""
    versions = {name: metadata.version(name) for name in ("gradtwin", "torch", "transformers")}
    receipt = describe(model) | {
        "weights_sha256": checksum(folder / WEIGHTS_FILE),
        "versions": versions,
    }
    write_json(folder / RECEIPT_FILE, receipt | extra, default=sorted)


def load_weights(model_class: Any, base: Any, folder: str | os.PathLike[str]) -> Any:
    folder = Path(folder)
    try:
        return _load(model_class, base, folder)
    except KeyError as error:
        raise ValueError(f"{folder} cannot be loaded: it lacks {error}") from None
    except (FileNotFoundError, SafetensorError, ValueError) as error:
        raise ValueError(f"{folder} cannot be loaded: {error}") from None


def _load(model_class: Any, base: Any, folder: Path) -> Any:
    if (folder / RECEIPT_FILE).is_file():
        check_format(receipt := read_json(folder / RECEIPT_FILE), FORMAT, FORMAT_VERSION)
        if checksum(folder / WEIGHTS_FILE) not in (receipt["weights_sha256"], receipt.get(_NEXT)):
            raise ValueError(
                f"{WEIGHTS_FILE} is damaged, or is not the file that its receipt describes; "
                f"if you replaced it on purpose, delete {RECEIPT_FILE}"
            )
    state = safetensors.torch.load_file(folder / WEIGHTS_FILE)
    saved = read_description(state[DESCRIPTION])
    mismatch = f"it was trained on {saved['model']}, and {model_name(base)} has other weights"
    if base.config.model_type != saved["model_type"]:
        raise ValueError(mismatch)
    if saved["peft"] and not hasattr(base, "active_peft_config"):
        import peft

        with torch.random.fork_rng([]):
            base = peft.get_peft_model(
                base, peft.get_peft_config(saved["peft"]), saved["peft_name"]
            )
    model = model_class(base, AttachSettings(**saved["settings"]))
    expected = (
        dict(model.named_parameters())
        | dict(model.named_buffers())
        | {DESCRIPTION: state[DESCRIPTION]}
    )
    for name, saved_tensor in state.items():
        if name not in expected:
            raise ValueError(
                f"{mismatch}: no {name}. An adapter from add_adapter must be added again first"
            )
        if expected[name].shape != saved_tensor.shape:
            raise ValueError(
                f"{mismatch}: {name} was {list(saved_tensor.shape)} and is {list(expected[name].shape)}. "
                "If the embeddings were resized, resize them again first"
            )
    model.load_state_dict(state, strict=False)
    return model.eval()
