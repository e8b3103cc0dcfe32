"""Compares the built-in layers of Equinox and Haiku with torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import torch
from torch import nn

import parity
from experiments.real_ports._case import Case, without_names


class Layer(NamedTuple):
    """A pair of layers. `port` builds an Equinox module from a key, or is a Haiku function.

    `reason` gives the cause if the two are known to differ.
    """

    original: Callable[[], nn.Module]
    port: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    torch_call: Callable[..., Any] | None = None
    jax_call: Callable[..., Any] = lambda module, *args: module(*args)
    reason: str = ""


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))


def _self_attention(module: Any, x: Any) -> Any:
    return module(x, x, x)[0]


_ROWS, _TOKENS, _IMAGES, _STATE = ((2, 6),), ((2, 5, 6),), ((2, 4, 5, 5),), ((2, 6), (2, 4))
_EQUINOX = {
    "MLP": Layer(_mlp, partial(eqx.nn.MLP, 6, 3, 6, 2), _ROWS),
    "Conv2d": Layer(lambda: nn.Conv2d(4, 4, 3), partial(eqx.nn.Conv2d, 4, 4, 3), _IMAGES),
    "ConvTranspose2d": Layer(
        lambda: nn.ConvTranspose2d(4, 4, 3, 2), partial(eqx.nn.ConvTranspose2d, 4, 4, 3, 2), _IMAGES
    ),
    "LayerNorm": Layer(lambda: nn.LayerNorm(6), lambda key: eqx.nn.LayerNorm(6), _ROWS),
    "GroupNorm": Layer(lambda: nn.GroupNorm(2, 4), lambda key: eqx.nn.GroupNorm(2, 4), _IMAGES),
    "MultiheadAttention": Layer(
        lambda: nn.MultiheadAttention(6, 2, bias=False, batch_first=True),
        partial(eqx.nn.MultiheadAttention, 2, 6),
        _TOKENS,
        _self_attention,
        lambda module, x: module(x, x, x),
    ),
    "GRUCell": Layer(lambda: nn.GRUCell(6, 4), partial(eqx.nn.GRUCell, 6, 4), _STATE),
    "LSTMCell": Layer(
        lambda: nn.LSTMCell(6, 4),
        partial(eqx.nn.LSTMCell, 6, 4),
        _STATE,
        lambda module, x, h: module(x, (h, h / 3)),
        lambda module, x, h: module(x, (h, h / 3)),
    ),
}
_HAIKU = {
    "MLP": Layer(_mlp, lambda x: hk.nets.MLP([6, 6, 3])(x), _ROWS),
    "Conv2D": Layer(lambda: nn.Conv2d(4, 4, 3, padding=1), lambda x: hk.Conv2D(4, 3)(x), _IMAGES),
    "Conv2DTranspose": Layer(
        lambda: nn.ConvTranspose2d(4, 4, 3, 2),
        lambda x: hk.Conv2DTranspose(4, 3, 2, padding="VALID")(x),
        _IMAGES,
    ),
    "LayerNorm": Layer(lambda: nn.LayerNorm(6), lambda x: hk.LayerNorm(-1, True, True)(x), _ROWS),
    "GroupNorm": Layer(lambda: nn.GroupNorm(2, 4), lambda x: hk.GroupNorm(2)(x), _IMAGES),
    "MultiHeadAttention": Layer(
        lambda: nn.MultiheadAttention(6, 2, batch_first=True),
        lambda x: hk.MultiHeadAttention(2, 3, w_init=jax.numpy.zeros)(x, x, x),
        _TOKENS,
        _self_attention,
    ),
    "VanillaRNN": Layer(
        lambda: nn.RNNCell(6, 4, nonlinearity="relu"),
        lambda x, h: hk.VanillaRNN(4)(x, h)[0],
        _STATE,
    ),
    "GRU": Layer(
        lambda: nn.GRUCell(6, 4),
        lambda x, h: hk.GRU(4)(x, h)[0],
        _STATE,
        reason="Haiku applies the reset gate before the product, and torch after it",
    ),
}


def layer_cases(seed: int) -> Iterator[Case]:
    for library, layers in {"Equinox": _EQUINOX, "Haiku": _HAIKU}.items():
        for name, layer in layers.items():
            for named in True, False:
                run = partial(_compare, layer, library, seed, named=named)
                variant = name if named else f"{name}, no names"
                yield Case(library, variant, "real" if layer.reason else "right", run, layer.reason)


def _compare(layer: Layer, library: str, seed: int, *, named: bool) -> parity.Report:
    torch.manual_seed(seed)
    original, rng, key = layer.original(), np.random.default_rng(seed), jax.random.key(seed)
    for parameter in original.parameters():
        parameter.data.normal_(0, 0.5)
    args = [rng.normal(size=shape).astype(np.float32) for shape in layer.shapes]

    def each_example(module: Any, *args: Any) -> Any:
        return jax.vmap(partial(layer.jax_call, module))(*args)

    call: Callable[..., Any] | None = None
    if library == "Haiku":
        function: Any = hk.without_apply_rng(hk.transform(layer.port))
        example = [np.moveaxis(x, 1, -1) if x.ndim == 4 else x for x in args]
        port = function.apply, function.init(key, *example)
    else:
        port, call = layer.port(key=key), each_example
    if not named:
        apply, params = port if call is None else (call, port)
        port, call = without_names(apply, params, seed), None
    return parity.compare_modules(
        original, port, *args, torch_call=layer.torch_call, jax_call=call, seed=seed
    )
