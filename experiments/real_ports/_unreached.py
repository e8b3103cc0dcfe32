"""Decoders of transformers 5 against a port, with faults that one row of six tokens does not reach."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import parity
from experiments._editing import Fault, edited
from experiments.real_ports import _decoder
from experiments.real_ports._case import Case, Line, scale_weights

_SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
_SIZES |= {"max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_LONG_ROPE = _PLAIN_ROPE | {"rope_type": "longrope", "original_max_position_embeddings": 256}
_LONG_ROPE |= {"factor": 2.0, "short_factor": [1, 1, 1.25, 1.5], "long_factor": [1, 1.5, 2, 4]}

# The model type and its settings. In the last two, the port decodes with a cache.
DECODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Gemma3": ("gemma3_text", _MIXED | {"sliding_window": 200}),
    "GptOss": (
        "gpt_oss",
        _MIXED | {"sliding_window": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"rope_parameters": _PLAIN_ROPE, "swiglu_limit": 7.0},
    ),
    "Qwen3": ("qwen3", {"rope_parameters": _LONG_ROPE}),
    "Llama4": (
        "llama4_text",
        {"attention_chunk_size": 48, "floor_scale": 160, "no_rope_layers": [1, 0], "moe_layers": []}
        | {"intermediate_size_mlp": 24, "use_qk_norm": False},
    ),
    "Olmo": ("olmo", {"clip_qkv": 8.0}),
    "CachedGemma3": ("gemma3_text", _MIXED | {"sliding_window": 24}),
    "CachedLlama4": (
        "llama4_text",
        {"attention_chunk_size": 20, "floor_scale": 64, "no_rope_layers": [1, 0], "moe_layers": []}
        | {"intermediate_size_mlp": 24, "use_qk_norm": False},
    ),
}  # fmt: skip

# fmt: off
_DEVELOPMENT = [
    Fault("Gemma3", "window one too wide", "_visible", "keys < config.sliding_window", "keys <= config.sliding_window"),
    Fault("Gemma3", "no window", "_visible", "visible &= queries - keys < config.sliding_window", "visible &= True"),
    Fault("Gemma3", "window in every layer", "_visible", 'kind == "sliding_attention"', 'kind != ""'),
    Fault("Gemma3", "mask ignored", "_visible", " & (mask[:, None, None, :] != 0)", ""),
    Fault("GptOss", "window one too narrow", "_visible", "keys < config.sliding_window", "keys + 1 < config.sliding_window"),
    Fault("GptOss", "gate not clamped", "_experts", "jnp.minimum(hidden[..., 0::2], config.swiglu_limit)", "hidden[..., 0::2]"),
    Fault("GptOss", "up clamped from above only", "_experts", "-config.swiglu_limit, config", "None, config"),
    Fault("GptOss", "gate clamped from below too", "_experts", "jnp.minimum(hidden[..., 0::2], ", "jnp.clip(hidden[..., 0::2], -config.swiglu_limit, "),
    Fault("GptOss", "routed by the batch's mean", "_experts", '"mlp.router", x)', '"mlp.router", x.mean(0, keepdims=True))'),
    Fault("Qwen3", "never the long factors", "_rotate", 'rope["long_factor"] if', 'rope["short_factor"] if'),
    Fault("Qwen3", "long factors one token early", "_rotate", "length > trained", "length >= trained"),
    Fault("Qwen3", "norm over the batch", "_norm", "(x * x).mean(-1, keepdims=True)", "(x * x).mean((0, -1), keepdims=True)"),
    Fault("Qwen3", "first row's mask for all", "_visible", "mask[:, None, None, :]", "mask[:1, None, None, :]"),
    Fault("Llama4", "chunks as a window", "_visible", "(queries - start) // size == (keys - start) // size", "queries - keys < size"),
    Fault("Llama4", "chunks ignore padding", "_visible", "start = mask.argmax(1)", "start = 0 * mask.argmax(1)"),
    Fault("Llama4", "temperature a token late", "_attention", "(positions + 1) //", "positions //"),
    Fault("Olmo", "values not clipped", "_attention", "v = jnp.clip(v, -limit, limit)", "v = v"),
    Fault("Olmo", "another limit", "_attention", "jnp.clip(q, -limit, limit)", "jnp.clip(q, -10, 10)"),
    Fault("CachedGemma3", "no window in decoding", "_visible", '"sliding_attention":', '"sliding_attention" and len(positions) > 1:'),
    Fault("CachedGemma3", "cache forgets the padding", "decoded", "seen = mask[:, : past + 1]", "seen = jnp.ones_like(mask[:, : past + 1])"),
]
_HELD_OUT = [
    Fault("Gemma3", "window in the other layers", "_visible", 'kind == "sliding_attention"', 'kind == "full_attention"'),
    Fault("Gemma3", "positions wrap round", "_forward", "past + jnp.arange(tokens.shape[1])", "(past + jnp.arange(tokens.shape[1])) % 256"),
    Fault("GptOss", "window counted from the end", "_visible", "queries - keys < config", "len(keys) - 1 - keys < config"),
    Fault("GptOss", "product clamped", "_experts", "(up + 1) * gate *", "jnp.clip((up + 1) * gate, -49, 49) *"),
    Fault("Qwen3", "long factors for late tokens only", "_rotate", "np.array(factors)", 'jnp.where(positions[:, None, None] < trained, np.array(rope["short_factor"]), np.array(factors))'),
    Fault("Qwen3", "positions in int8", "_rotate", "positions[:, None, None].astype(", "positions[:, None, None].astype(jnp.int8).astype("),
    Fault("Llama4", "no temperature", "_attention", "config.attn_scale *", "0 *"),
    Fault("Olmo", "scores clipped too", "_attention", "q, k) / width**0.5", "q, k).clip(-60, 60) / width**0.5"),
    Fault("Olmo", "heads merged over the batch", "_attention", "bhqk,bkhd->bqhd", "bhqk,bkhd->qbhd"),
    Fault("CachedLlama4", "cache keeps 32 keys", "_attention", "jnp.concatenate([cached[0], k], 1)", "jnp.concatenate([cached[0].at[:, :-32].set(0), k], 1)"),
]
# fmt: on
FAULTS = [*_DEVELOPMENT, *(fault._replace(held_out=True) for fault in _HELD_OUT)]


def decoder_cases(name: str, seed: int, sources: Path) -> Iterator[Case]:
    def with_fault(fault: Fault) -> tuple[parity.Report, Line]:
        module, line = edited(_decoder.__name__, fault, sources)
        return _compare(name, module, seed), line

    yield Case(name, "float32", "right", partial(_compare, name, _decoder, seed))
    yield Case(name, "large weights", "right", partial(_compare, name, _decoder, seed, 2))
    for fault in (fault for fault in FAULTS if fault.model == name):
        run = partial(with_fault, fault)
        yield Case(name, f"unreached, {fault.name}", "unreached", run, held_out=fault.held_out)


def _compare(name: str, port: Any, seed: int, scale: float | None = None) -> parity.Report:
    kind, settings = DECODERS[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    original = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    scale_weights(original, scale)
    params = {key: x.detach().numpy() for key, x in original.named_parameters()}
    tokens = np.random.default_rng(seed).integers(3, 50, (1, 6))

    def call(model: Any, input_ids: Any, attention_mask: Any) -> Any:
        return model(input_ids, attention_mask).logits

    return parity.compare_modules(
        original,
        (partial(port.decoded if name.startswith("Cached") else port.logits, config), params),
        tokens,
        np.ones_like(tokens),
        weights=lambda state: {key: state[key] for key in params},
        calls=(call, None),
        seed=seed,
    )
