"""The originals and ports that are timed, and the floor for each pair."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jaxtyping import Int

import parity
from experiments.scanned_gpt2 import _port as scanned

_GPT2_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2},
    "124M": {},
    "500M": {"n_embd": 1280, "n_layer": 22, "n_head": 20},
}


class Subject(NamedTuple):
    original: torch.nn.Module
    apply: Callable[..., Any]
    params: Any
    tokens: Int[np.ndarray, "1 T"]

    def verdict(self, seed: int, *, explore: bool) -> str:
        port = self.apply, self.params
        return parity.compare_modules(
            self.original,
            port,
            self.tokens,
            torch_call=lambda m, x: m(x)[0],
            seed=seed,
            explore=explore,
        ).verdict

    def floor(self) -> str:
        """Both passes of both models, in float32 and float64. The port's are compiled as one."""
        for dtype in ("float32", "float64"):
            model = self.original.to(getattr(torch, dtype)).eval()
            model(torch.tensor(self.tokens))[0].sum().backward()
            model.zero_grad()
            with jax.enable_x64(dtype == "float64"):
                params = jax.tree.map(partial(_cast, dtype), self.params)
                step = jax.jit(jax.value_and_grad(lambda p, x: self.apply(p, x).sum()))
                jax.block_until_ready(step(params, self.tokens))
        return ""

    def untraceable(self) -> "Subject":
        """The same port behind a branch on its values, so that it must run eagerly."""

        def apply(params: Any, tokens: Any) -> Any:
            output = self.apply(params, tokens)
            return jnp.nan_to_num(output) if jnp.isnan(output).any() else output

        return self._replace(apply=apply)


def make_subject(model: str, size: str, *, is_faulty: bool, seed: int) -> Subject:
    """A faulty port has another rotary base or another epsilon than its original."""
    torch.manual_seed(seed)
    library: Any = transformers
    if model == "Llama":  # as in the manual
        base = 500_000 if is_faulty else 10_000
        config = library.LlamaConfig(50, 16, 24, 2, 2, rope_theta=base)
        flax = library.FlaxLlamaModel(config)
        tokens = np.array([[3, 14, 15, 9, 26, 5]])
        return Subject(library.LlamaModel(config), partial(_flax, flax), flax.params, tokens)
    config = library.GPT2Config(**_GPT2_SIZES[size], bos_token_id=0, eos_token_id=0)
    tokens = np.random.default_rng(seed).integers(config.vocab_size, size=(1, 12))
    if model == "GPT-2":
        flax = library.FlaxGPT2LMHeadModel(copy.deepcopy(config), _do_init=False)
        apply, shapes = partial(_flax, flax), flax.params_shape_tree
    else:
        apply, shapes = partial(scanned.logits, config.n_head), scanned.blank_params(config)
    config.layer_norm_epsilon = 1e-6 if is_faulty else 1e-5
    params = jax.tree.map(lambda x: jax.device_put(np.full(x.shape, 0.01, np.float32)), shapes)
    return Subject(library.GPT2LMHeadModel(config), apply, params, tokens)


def _cast(dtype: str, x: jax.Array) -> Any:
    return x if x.dtype == dtype else jax.device_put(np.asarray(x, dtype))  # compiles nothing


def _flax(model: Any, params: Any, tokens: Any) -> Any:
    return model(tokens, params=params)[0]
