"""torch's operators as functions of NumPy arrays, and the intermediate values of its fused ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parity._backends.torch_tensors import tensors_in, to_torch
from parity._core.arrays import Array, to_numpy
from parity._core.program import Kind

_COPIES = {"clone", "_to_copy", "contiguous", "repeat", "flip", "roll"}
_MOVES = {"cat", "stack", "embedding", "index", "index_select", "gather", "where", "masked_fill"}
_MOVES |= {"copy", "constant_pad_nd", "relu", "neg", "maximum", "minimum", "clamp", "tril", "triu"}
_MOVES |= {"index_put", "max_pool2d_with_indices", "select_backward", "slice_backward"}

_NESTS = (list, tuple)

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

    def written(self, storage: Tensor, values: Array) -> list[Array]:
        """A copy of the storage, with these values in the tensor's place."""
        offsets = torch.arange(len(storage)).as_strided(self.shape, self.strides, self.offset)
        return [to_numpy(storage.index_put([offsets], to_torch(values).to(storage)), copy=False)]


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
        self._args = self._with_placeholders(list(args))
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
        return type(value)(map(self._with_placeholders, value)) if type(value) in _NESTS else value


class _Operand(NamedTuple):
    position: int


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _with_tensors(value: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(value, _Operand):
        return tensors[value.position]
    if type(value) in _NESTS:
        return type(value)(_with_tensors(item, tensors) for item in value)
    return value


def _from_numpy_strided(array: Array) -> Tensor:
    """Convert with the same strides, since the strides of an operator's results depend on them."""
    return torch.from_numpy(array) if array.dtype.isbuiltin == 1 else to_torch(array)


def intermediates(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[Call, list[Any]]]:
    """Yield functions, with their arguments, for the intermediates that an unfused port computes.

    Each takes only what all its results depend on, or they would match whatever the rest were.
    """
    if name in ("addmm", "addmv", "baddbmm"):
        yield torch.matmul, [args[1], args[2]]
    elif name == "convolution" and args[2] is not None:
        yield torch.convolution, [args[0], args[1], None, *args[3:]]
    elif name == "native_layer_norm":
        yield _normalised_over, [args[0], list(range(-len(args[1]), 0)), args[4]]
        if args[2] is not None:
            yield torch.layer_norm, [*args[:3], None, args[4]]
    elif name == "native_group_norm":
        yield _group_norm, [args[0], args[6], args[7]]
        if args[1] is not None:
            yield torch.group_norm, [args[0], args[6], args[1], None, args[7]]
    elif name == "native_batch_norm":
        statistics = [None, None] if args[5] else args[3:5]
        yield _batch_norm, [args[0], *statistics, args[7]]
        if args[1] is not None:
            yield _scaled_batch_norm, [args[0], *statistics, args[1], args[7]]
    elif name in ("_softmax", "_safe_softmax", "_log_softmax"):
        yield _softmax, [args[0], args[1]]
    elif name == "_scaled_dot_product_flash_attention_for_cpu":
        is_causal = args[4] if len(args) > 4 else False
        scale = kwargs.get("scale") or args[0].shape[-1] ** -0.5
        yield from ((torch.mul, [x, scale]) for x in args[:2])
        yield _attention, [*args[:2], is_causal, kwargs.get("attn_mask"), scale]


def _softmax(x: Tensor, axis: int) -> list[Tensor]:
    shifted = x - x.amax(axis, keepdim=True)
    return [shifted, shifted.exp(), shifted.exp().sum(axis), x.softmax(axis)]


def _attention(q: Tensor, k: Tensor, is_causal: bool, mask: Any, scale: float) -> list[Tensor]:
    products = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    scores = products * scale + (0 if mask is None else mask)
    causal = [torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()] * is_causal
    scores = scores.masked_fill(~causal[0], -torch.inf) if is_causal else scores
    return [products, products * scale, scores, *_softmax(scores, -1), *causal]


def _normalised(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> list[Tensor]:
    std = (variance + eps).sqrt()
    return [mean * 1, variance * 1, variance + eps, std, x - mean, (x - mean) / std]


def _normalised_over(x: Tensor, axes: list[int], eps: float) -> list[Tensor]:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    sums = [x.sum(axes), (x - mean) ** 2, ((x - mean) ** 2).sum(axes)]
    return [*sums, *_normalised(x, mean, variance, eps)]


def _by_channel(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(-1, *[1] * (like.ndim - 2))


def _group_norm(x: Tensor, groups: int, eps: float) -> list[Tensor]:
    return _normalised_over(x.reshape(len(x), groups, -1), [2], eps)


def _batch_norm(x: Tensor, mean: Any, variance: Any, eps: float) -> list[Tensor]:
    if mean is None:
        return _normalised_over(x, [0, *range(2, x.ndim)], eps)
    return _normalised(x, _by_channel(mean, x), _by_channel(variance, x), eps)


def _scaled_batch_norm(x: Tensor, mean: Any, variance: Any, weight: Tensor, eps: float) -> Tensor:
    return _batch_norm(x, mean, variance, eps)[-1] * _by_channel(weight, x)
