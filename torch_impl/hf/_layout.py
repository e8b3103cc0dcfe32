"""Finds the parts of a Hugging Face model that distillation and an attached memory work with."""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

# The names that model families use for the attention module, and its input and output projections.
_ATTENTION_LAYOUTS = (
    ("self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj"),
    ("self_attn", ("q_proj", "k_proj", "v_proj"), "out_proj"),
    ("self_attn", ("q_proj", "k_proj", "v_proj"), "dense"),
    ("self_attn", ("qkv_proj",), "o_proj"),
    ("attn", ("c_attn",), "c_proj"),
)


class Attention(NamedTuple):
    """An attention block. The outputs of `inputs`, concatenated, are the queries, keys and values."""

    layer: nn.Module
    inputs: list[nn.Module]
    output: nn.Module


def input_device(model: Any) -> torch.device:
    """Returns where a model takes its tokens. An offloaded embedding runs on its first accelerator."""
    device: torch.device = model.get_input_embeddings().weight.device
    if device.type != "meta" or not getattr(model, "hf_device_map", None):
        return device
    resident = (x.device for x in model.parameters() if not (x.is_meta or x.is_cpu))
    return next(resident, torch.device("cpu"))


def context_length(*models: Any) -> float:
    """Returns the most positions that all the models take, or infinity if none has a limit."""
    configs = (model.config.get_text_config() for model in models)
    return min(getattr(config, "max_position_embeddings", None) or math.inf for config in configs)


class ModelLayout:
    """Locates a model's modules. Layers are looked up on each use, since peft may replace them."""

    def __init__(self, model: Any) -> None:
        if getattr(model, "get_output_embeddings", lambda: None)() is None:
            raise TypeError(
                f"model is a {type(model).__name__} without an output head; "
                "load it with AutoModelForCausalLM or AutoModelForImageTextToText"
            )
        if model.config.is_encoder_decoder:
            raise TypeError(
                f"model is a {type(model).__name__}, an encoder-decoder; pass a causal one"
            )
        self.model = getattr(model, "get_base_model", lambda: model)()  # under peft's wrapper
        self.decoder = model.get_decoder()
        self.config = model.config.get_text_config()
        self.embedding = model.get_input_embeddings()
        self.head = model.get_output_embeddings()
        self.image_token: int | None = getattr(model.config, "image_token_id", None)
        self.hidden_size: int = self.config.hidden_size

    @property
    def device(self) -> torch.device:
        """Where the stores compute. A model that is split over devices has its activations sent there."""
        return input_device(self.model)

    def embed(self, ids: Int[Tensor, "*n"]) -> Float[Tensor, "*n D"]:
        embeddings: Tensor = self.embedding(ids)
        return embeddings.to(self.device)

    def head_rows(self, ids: Int[Tensor, "*n"]) -> Float[Tensor, "*n D"]:
        weight: Tensor = self.head.weight.detach()
        return weight[ids.to(weight.device)].to(ids.device)

    def layers(self) -> nn.ModuleList:
        for module in self.decoder.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return module
        raise self._unsupported("list of layers", "slots", "adapter")

    def feed_forward(self, index: int) -> nn.Module:
        module = getattr(self.layers()[index], "mlp", None)
        if not isinstance(module, nn.Module):
            raise self._unsupported("module named mlp", "adapter")
        return module

    def attention(self) -> Attention:
        """Returns the attention block two thirds of the way up, and below the last layer."""
        layers = self.layers()
        layer = layers[max(0, min(2 * len(layers) // 3, len(layers) - 2))]
        for name, inputs, output in _ATTENTION_LAYOUTS:
            candidates = [
                getattr(getattr(layer, name, None), part, None) for part in (*inputs, output)
            ]
            if len(modules := [x for x in candidates if isinstance(x, nn.Module)]) == len(
                candidates
            ):
                return Attention(layer, modules[:-1], modules[-1])
        raise self._unsupported("attention of a known layout", "slots")

    def heads(self) -> tuple[int, int, int]:
        """Returns the number of query heads, the number of key heads, and the head dimension."""
        heads = self.config.num_attention_heads
        key_heads = getattr(self.config, "num_key_value_heads", None) or heads
        return heads, key_heads, getattr(self.config, "head_dim", None) or self.hidden_size // heads

    def _unsupported(self, part: str, *stores: str) -> ValueError:
        return ValueError(
            f"a {self.config.model_type} model has no {part}; leave {' and '.join(stores)} out of stores"
        )
