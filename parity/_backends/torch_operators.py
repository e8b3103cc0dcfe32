"""torch's operators as functions of NumPy arrays, and the intermediate values of its fused ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parity._backends.torch_tensors import to_torch
from parity._backends.torch_widening import tensors_in
from parity._core.arrays import Array, to_numpy
from parity._core.program import Kind

_COPIES = {"clone", "_to_copy", "contiguous", "repeat", "flip", "roll"}
_MOVES = {"cat", "stack", "embedding", "index", "index_select", "gather", "where", "masked_fill"}
_MOVES |= {"copy", "constant_pad_nd", "relu", "neg", "maximum", "minimum", "clamp", "tril", "triu"}
_MOVES |= {"index_put", "max_pool2d_with_indices", "select_backward", "slice_backward"}

Call = Callable[..., Any]


class Layout(NamedTuple):
    """A tensor's position in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()), x.is_conj())

    def within(self, storage: Tensor) -> Tensor:
        x = storage.reshape(-1).view(self.dtype).as_strided(self.shape, self.strides, self.offset)
        return x.conj() if self.is_conj else x

    def read(self, storage: Array) -> list[Array]:
        return [to_numpy(self.within(to_torch(storage)), copy=False)]


def whole_storage(x: Tensor) -> Tensor:
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


def kind_of(name: str) -> Kind:
    name = name.removesuffix("_")
    return "view" if name in _COPIES else "move" if name in _MOVES else "arithmetic"


class Replay:
    """One call of an operator, replayed with NumPy arrays in place of its tensors.

    For a tensor that the operator mutates, it takes the whole storage and returns a new one, so no
    array is ever modified. Every other result is a whole storage too.
    """

    def __init__(self, op: Call, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> None:
        self._op = op
        self.operands: list[Tensor] = []
        self._args = self._with_placeholders(args)
        self._kwargs = {name: self._with_placeholders(value) for name, value in kwargs.items()}
        self._layouts = [(x.device, Layout.of(x)) for x in self.operands]
        self.written = [i for i, x in enumerate(self.operands) if any(x is w for w in written)]
        self.kept: list[int] = []  # the results that have a storage of their own

    @property
    def literals(self) -> tuple[float, ...]:
        return tuple(filter(_is_number, self._args))

    def __call__(self, *arrays: Array, literals: Sequence[float] | None = None) -> list[Array]:
        numbers = iter(self.literals if literals is None else literals)
        args = [next(numbers) if _is_number(arg) else arg for arg in self._args]
        tensors, storages = [], []
        for index, (array, (device, layout)) in enumerate(zip(arrays, self._layouts, strict=True)):
            if index in self.written:
                storages.append(to_torch(array).to(device, copy=True))
                tensors.append(layout.within(storages[-1]))
            else:
                tensors.append(_from_numpy_strided(array).to(device))
        options = {name: _with_tensors(value, tensors) for name, value in self._kwargs.items()}
        results = tensors_in([self._op(*_with_tensors(args, tensors), **options)])
        storages += [whole_storage(results[index]) for index in self.kept]
        if "empty" in str(self._op):
            storages[0].zero_()
        return [to_numpy(storage, copy=False) for storage in storages]

    def _with_placeholders(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.operands.append(value)
            return _Operand(len(self.operands) - 1)
        return (
            list(map(self._with_placeholders, value)) if isinstance(value, list | tuple) else value
        )


class _Operand(NamedTuple):
    position: int


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _with_tensors(value: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(value, _Operand):
        return tensors[value.position]
    return [_with_tensors(item, tensors) for item in value] if isinstance(value, list) else value


def _from_numpy_strided(array: Array) -> Tensor:
    """Convert with the same strides, since the strides of an operator's results depend on them."""
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else to_torch(array)


def intermediates(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[Call, list[Any]]]:
    """Yield functions, with their arguments, for the intermediates that an unfused port computes."""
    if name in ("addmm", "addmv", "baddbmm"):
        yield torch.matmul, [args[1], args[2]]
    elif name == "convolution" and args[2] is not None:
        yield torch.convolution, [args[0], args[1], None, *args[3:]]
    elif name == "native_layer_norm":
        yield _layer_norm, [args[0], len(args[1]), args[2], args[4]]
    elif name == "native_group_norm":
        yield _group_norm, [args[0], args[6], args[1], args[7]]
    elif name == "native_batch_norm":
        statistics = [None, None] if args[5] else args[3:5]
        yield _batch_norm, [args[0], *statistics, args[1], args[7]]
    elif name in ("_softmax", "_safe_softmax", "_log_softmax"):
        yield _softmax, [args[0], args[1]]
    elif name == "_scaled_dot_product_flash_attention_for_cpu":
        is_causal = args[4] if len(args) > 4 else False
        yield _attention, [*args[:2], is_causal, kwargs.get("attn_mask"), kwargs.get("scale")]


def _softmax(x: Tensor, axis: int) -> list[Tensor]:
    shifted = x - x.amax(axis, keepdim=True)
    return [shifted, shifted.exp(), shifted.exp().sum(axis), x.softmax(axis)]


def _attention(
    q: Tensor, k: Tensor, is_causal: bool, mask: Any, scale: float | None
) -> list[Tensor]:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    products = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    scores = products * scale + (0 if mask is None else mask)
    if is_causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return [q * scale, k * scale, products, products * scale, scores, *_softmax(scores, -1)]


def _normalised(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> list[Tensor]:
    std = (variance + eps).sqrt()
    return [mean * 1, variance * 1, variance + eps, std, x - mean, (x - mean) / std]


def _normalised_over(x: Tensor, axes: list[int], eps: float) -> list[Tensor]:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    sums = [x.sum(axes), (x - mean) ** 2, ((x - mean) ** 2).sum(axes)]
    return [*sums, *_normalised(x, mean, variance, eps)]


def _by_channel(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(-1, *[1] * (like.ndim - 2))


def _layer_norm(x: Tensor, axes: int, weight: Tensor | None, eps: float) -> list[Tensor]:
    values = _normalised_over(x, list(range(-axes, 0)), eps)
    return values if weight is None else [*values, values[-1] * weight]


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, eps: float) -> list[Tensor]:
    values = _normalised_over(x.reshape(len(x), groups, -1), [2], eps)
    if weight is None:
        return values
    return [*values, values[-1].reshape(x.shape) * _by_channel(weight, x)]


def _batch_norm(x: Tensor, mean: Any, variance: Any, weight: Any, eps: float) -> list[Tensor]:
    if mean is None:
        values = _normalised_over(x, [0, *range(2, x.ndim)], eps)
    else:
        values = _normalised(x, _by_channel(mean, x), _by_channel(variance, x), eps)
    return values if weight is None else [*values, values[-1] * _by_channel(weight, x)]
