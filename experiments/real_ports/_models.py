"""Tiny models from transformers 4.57, each in PyTorch and in Flax, with and without faults."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import parity
from experiments._editing import Fault, edited
from experiments.real_ports._case import Case, Line, Truth, scale_weights, without_names
from experiments.real_ports._faults import FAULTS, UNDECIDABLE
from experiments.scanned_gpt2 import _port as scanned

_TEXT = {"vocab_size": 50, "max_position_embeddings": 32}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_IMAGE = {"image_size": 8, "patch_size": 4}
_DECODER = _TEXT | _LAYERS | {"num_key_value_heads": 1}
_GPT2 = {"vocab_size": 50, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
_WHISPER = {"vocab_size": 50, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 5}
_WHISPER |= dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
)
_WHISPER |= {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}


class Family(NamedTuple):
    """`inputs` makes torch's keyword arguments; `extra` adds those that only Flax's module needs."""

    config: dict[str, Any]
    wrong_activation: dict[str, Any]
    inputs: Callable[[np.random.Generator], dict[str, Any]]
    extra: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}
    outputs: tuple[str, ...] = ("last_hidden_state",)


def _text(rng: np.random.Generator, prefix: str = "") -> dict[str, Any]:
    """The second row is padded."""
    mask = np.arange(6) < np.array([[6], [4]])
    return {f"{prefix}input_ids": rng.integers(1, 50, (2, 6)), f"{prefix}attention_mask": 1 * mask}


def _image(rng: np.random.Generator, size: int = 8) -> dict[str, Any]:
    return {"pixel_values": rng.normal(size=(2, 3, size, size)).astype(np.float32)}


def _audio(rng: np.random.Generator) -> dict[str, Any]:
    return {"input_features": rng.normal(size=(2, 4, 10)).astype(np.float32)} | _text(
        rng, "decoder_"
    )


def _positions(inputs: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    shape = inputs[f"{prefix}input_ids"].shape
    return {f"{prefix}position_ids": jnp.broadcast_to(jnp.arange(shape[1]), shape)}


_POOLED = ("last_hidden_state", "pooler_output")
FAMILIES = {
    "Bert": Family(_TEXT | _LAYERS, {"hidden_act": "gelu_new"}, _text, _positions, _POOLED),
    "GPT2": Family(_GPT2, {"activation_function": "gelu"}, _text, _positions),
    "ViT": Family(_LAYERS | _IMAGE, {"hidden_act": "gelu_new"}, _image, outputs=_POOLED),
    "CLIP": Family(
        {
            "text_config": _TEXT | _LAYERS | {"eos_token_id": 2},
            "vision_config": _LAYERS | _IMAGE,
            "projection_dim": 8,
        },
        {"vision_config": _LAYERS | _IMAGE | {"hidden_act": "gelu"}},
        lambda rng: _text(rng) | _image(rng),
        _positions,
        ("logits_per_image", "text_embeds", "image_embeds"),
    ),
    "Whisper": Family(
        _WHISPER,
        {"activation_function": "gelu_new"},
        _audio,
        partial(_positions, prefix="decoder_"),
    ),
    "T5": Family(
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
        {"feed_forward_proj": "gelu"},
        lambda rng: _text(rng) | _text(rng, "decoder_"),
    ),
    "Llama": Family(_DECODER, {"hidden_act": "gelu"}, _text, _positions),
    "Mistral": Family(_DECODER, {"hidden_act": "gelu"}, _text, _positions),
    "ResNet": Family(
        {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]},
        {"hidden_act": "gelu"},
        partial(_image, size=16),
        outputs=_POOLED,
    ),
}

# Settings that both sides are given, and under which the published Flax code is wrong.
_REAL_FAULTS: dict[str, tuple[dict[str, Any], str]] = {
    "Llama": ({"rope_theta": 500_000.0}, "Flax's rotary table always has the base 10,000"),
    "Mistral": ({"sliding_window": 3}, "Flax's window is one token too wide"),
}


def model_cases(name: str, seed: int, sources: Path) -> Iterator[Case]:
    """`sources` is the folder for the edited copies of the port."""
    variants: list[tuple[str, Truth, dict[str, Any], str]] = []
    for dtype, fault in itertools.product(("float32", "bfloat16"), (None, "activation", "epsilon")):
        variant = f"wrong {fault}, {dtype}" if fault else dtype
        variants.append(
            (variant, "planted" if fault else "right", {"dtype": dtype, "fault": fault}, "")
        )
    if name in _REAL_FAULTS:
        settings, reason = _REAL_FAULTS[name]
        variant = ", ".join(f"{key}={value:g}" for key, value in settings.items())
        variants.append((variant, "real", settings, reason))
    yield Case(name, "large weights", "right", partial(_compare, name, seed, scale=2))
    for variant, truth, options, reason in variants:
        run = partial(_compare, name, seed, **options)
        yield Case(name, variant, truth, run, reason)
        yield Case(name, f"{variant}, no names", truth, partial(run, named=False), reason)
    yield from _planted(name, partial(_compare_edited, seed=seed, sources=sources))


def scanned_cases(seed: int, sources: Path) -> Iterator[Case]:
    """GPT-2 against a port that runs inside `jit`, `vmap`, `scan` and `remat`."""

    def with_fault(fault: Fault) -> tuple[parity.Report, Line]:
        module, line = edited(scanned.__name__, fault, sources)
        return _compare_scanned(module, seed), line

    yield Case("Scanned", "float32", "right", partial(_compare_scanned, scanned, seed))
    yield from _planted("Scanned", with_fault)


def _planted(name: str, run: Callable[[Fault], tuple[parity.Report, Line]]) -> Iterator[Case]:
    for fault in FAULTS:
        if fault.model == name:
            variant = f"edited, {fault.name}"
            reason = UNDECIDABLE.get(fault.name, "")
            yield Case(name, variant, "planted", partial(run, fault), reason, fault.held_out)


def _compare_edited(fault: Fault, seed: int, sources: Path) -> tuple[parity.Report, Line]:
    short = fault.model.lower()
    module, line = edited(f"transformers.models.{short}.modeling_flax_{short}", fault, sources)
    return _compare(fault.model, seed, named=False, ports=module), line


def _compare_scanned(module: Any, seed: int) -> parity.Report:
    torch.manual_seed(seed)
    config = transformers.GPT2Config(**_GPT2)  # type: ignore[arg-type]
    return parity.compare_modules(
        transformers.GPT2LMHeadModel(config),
        (partial(module.logits, config.n_head), module.blank_params(config)),
        _text(np.random.default_rng(seed))["input_ids"],
        torch_call=lambda model, tokens: model(tokens).logits,
        seed=seed,
    )


def _compare(
    name: str,
    seed: int,
    dtype: str = "float32",
    fault: str | None = None,
    *,
    named: bool = True,
    scale: float | None = None,
    ports: Any = transformers,
    **settings: Any,
) -> parity.Report:
    """`dtype` is that of Flax's layers, and `ports` the module that has the Flax model."""
    family = FAMILIES[name]
    configure = getattr(transformers, f"{name}Config")
    torch.manual_seed(seed)
    original = getattr(transformers, f"{name}Model")(configure(**family.config | settings))
    scale_weights(original, scale)
    if fault == "epsilon":
        _change_one_epsilon(original)
    wrong = family.wrong_activation if fault == "activation" else {}
    with _clip_with_old_keywords():
        port = getattr(ports, f"Flax{name}Model")(
            configure(**family.config | settings | wrong), dtype=getattr(jnp, dtype), _do_init=False
        )
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), port.params_shape_tree)
        variables = zeros if "params" in zeros else {"params": zeros}

        def select_outputs(output: Any) -> dict[str, Any]:
            return {key: output[key] for key in family.outputs}

        def call(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
            return select_outputs(model(**inputs, **family.extra(inputs)))

        def apply(variables: Any, inputs: dict[str, Any]) -> dict[str, Any]:
            return call(partial(port.module.apply, variables), inputs)

        return parity.compare_modules(
            original,
            (port.module, variables) if named else without_names(apply, variables, seed),
            family.inputs(np.random.default_rng(seed)),
            torch_call=lambda model, inputs: select_outputs(model(**inputs)),
            jax_call=call if named else None,
            seed=seed,
        )


def _change_one_epsilon(model: torch.nn.Module) -> None:
    """Give the middle norm the other framework's epsilon. Two of the configs cannot set that."""
    keys = ("eps", "variance_epsilon")
    norms = [(layer, key) for layer in model.modules() for key in keys if hasattr(layer, key)]
    layer, key = norms[len(norms) // 2]
    setattr(layer, key, 1e-5 if getattr(layer, key) == 1e-6 else 1e-6)


@contextmanager
def _clip_with_old_keywords() -> Iterator[None]:
    """Flax's T5 calls `jnp.clip(x, a_max=...)`, which JAX no longer takes."""
    clip = jnp.clip

    def shim(x: Any, *bounds: Any, **named: Any) -> Any:
        return clip(x, *bounds, **{key.removeprefix("a_"): value for key, value in named.items()})

    with patch.object(jnp, "clip", shim):
        yield
