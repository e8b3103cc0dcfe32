"""The kernels of the study, each with a reference in plain torch and inputs of a test's usual size."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from parity import Constant

_LIGER, _PALLAS = "liger_kernel.ops.", "jax.experimental.pallas.ops.gpu."
_ROWS, _WIDTH, _EPS = 12, 100, 1e-6  # no block size divides the width

Draw = Callable[..., Tensor]  # normal values of a shape, in the dtype under test


class Subject(NamedTuple):
    """`call` takes the kernel's module, or an edited copy of it, and then the inputs."""

    module: str
    call: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Callable[[Draw], tuple[Any, ...]]
    framework: Literal["torch", "jax"] = "torch"


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + _EPS).rsqrt()).to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, _EPS)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    halves = (x.chunk(2, -1) for x in (q, k))
    turned = [torch.cat([-second, first], -1) for first, second in halves]
    return [x * cos[:, None] + y * sin[:, None] for x, y in zip((q, k), turned, strict=True)]


def _rope_inputs(draw: Draw) -> tuple[Any, ...]:
    angles = draw(1, 9, 12).repeat(1, 1, 2)
    return draw(2, 3, 9, 24), draw(2, 1, 9, 24), Constant(angles.cos()), Constant(angles.sin())


def _labels() -> Tensor:
    return torch.randint(_WIDTH, (_ROWS,)).index_fill(0, torch.tensor(3), -100)


def _liger_cross_entropy(module: ModuleType, logits: Tensor, labels: Tensor) -> Any:
    """Liger's gradient is wrong for a strided last axis, which would count for every planted fault."""
    return module.LigerCrossEntropyFunction.apply(logits.contiguous(), labels, None)[0]


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _pallas_attention(module: ModuleType, q: Any, k: Any, v: Any) -> Any:
    sizes = module.BlockSizes(*[32] * 6)
    return module.mha(q, k, v, None, q.shape[-1] ** -0.5, True, sizes)


def _norm_inputs(draw: Draw) -> tuple[Any, ...]:
    return draw(2, _ROWS // 2, _WIDTH), draw(_WIDTH), draw(_WIDTH)


SUBJECTS = {
    "Liger RMSNorm": Subject(
        _LIGER + "rms_norm",
        lambda module, x, weight: module.LigerRMSNormFunction.apply(x, weight, _EPS),
        _rms_norm,
        lambda draw: _norm_inputs(draw)[:2],
    ),
    "Liger LayerNorm": Subject(
        _LIGER + "layer_norm",
        lambda module, *args: module.LigerLayerNormFunction.apply(*args, _EPS),
        _layer_norm,
        _norm_inputs,
    ),
    "Liger RoPE": Subject(
        _LIGER + "rope",
        lambda module, *args: list(module.LigerRopeFunction.apply(*args)),
        _rope,
        _rope_inputs,
    ),
    "Liger SwiGLU": Subject(
        _LIGER + "swiglu",
        lambda module, *args: module.LigerSiLUMulFunction.apply(*args),
        lambda gate, up: functional.silu(gate) * up,
        lambda draw: (draw(_ROWS, _WIDTH), draw(_ROWS, _WIDTH)),
    ),
    "Liger cross-entropy": Subject(
        _LIGER + "cross_entropy",
        _liger_cross_entropy,
        lambda logits, labels: functional.cross_entropy(logits, labels),
        lambda draw: (draw(_ROWS, _WIDTH), _labels()),
    ),
    "flash attention": Subject(
        "experiments.kernel_study._flash",
        lambda module, *args: module.FlashAttention.apply(*args),
        _attention,
        lambda draw: tuple(draw(3, 1, 2, 72, 16)),
    ),
    "Pallas attention": Subject(
        _PALLAS + "attention",
        _pallas_attention,
        lambda *qkv: _attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
        lambda draw: tuple(draw(3, 1, 64, 2, 16)),
        "jax",
    ),
    "Pallas LayerNorm": Subject(
        _PALLAS + "layer_norm",
        lambda module, *args: module.layer_norm(*args, eps=_EPS),
        _layer_norm,
        _norm_inputs,
        "jax",
    ),
    "Pallas RMSNorm": Subject(
        _PALLAS + "rms_norm",
        lambda module, *args: module.rms_norm(*args, eps=_EPS),
        lambda x, weight, bias: _rms_norm(x, weight) + bias,
        _norm_inputs,
        "jax",
    ),
}


def inputs_of(subject: Subject, dtype: str, seed: int) -> tuple[Any, ...]:
    torch.manual_seed(seed)
    return subject.inputs(lambda *shape: torch.randn(shape).to(getattr(torch, dtype)))
