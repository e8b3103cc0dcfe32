"""Lays out a model's parameters as the columns of one matrix, which has a row for each gradient."""

import functools
import math
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torch_impl._sums import wide_dtype
from torch_impl.balance._graph import upstream_leaves

Parameters = nn.Module | Tensor | Mapping[str, Tensor] | Iterable[Tensor]


class ParameterLayout:
    """The trainable parameters, with the shared ones first. A sharded one counts as this rank's shard.

    Attributes:
        shared: The number of shared parameters.
        sharded: Whether the parameters are DTensors, as under FSDP2.
        sizes: Each parameter's number of columns.
        shared_size: The number of columns of the shared parameters.
        dtype: The matrix's dtype, which is at least float32.
        max_value: The largest number that all the parameters' dtypes can hold.
    """

    def __init__(self, model: Parameters, shared: Parameters | None) -> None:
        given = _tensors(model, "model")
        trainable = [param for param in given if param.requires_grad]
        if not trainable:
            raise ValueError(
                "model has no parameter that requires a gradient; "
                "if it is model.parameters(), that iterator may be exhausted"
            )
        chosen = trainable if shared is None else _shared(shared, given)
        self.params = trainable if shared is None else list(dict.fromkeys(chosen + trainable))
        self.shared = len(chosen)
        is_dtensor = {hasattr(param, "placements") for param in trainable}
        if len(is_dtensor) > 1:
            raise TypeError(
                "model mixes sharded and plain parameters; apply fully_shard to its root"
            )
        self.sharded = is_dtensor.pop()
        self.sizes = [self._local(param).numel() for param in self.params]
        self.shared_size = sum(self.sizes[: self.shared])
        dtypes = {param.dtype for param in trainable}
        self.dtype = functools.reduce(torch.promote_types, map(wide_dtype, dtypes))
        if self.dtype.is_complex:
            raise TypeError("model has complex parameters; store them with torch.view_as_real")
        self.device = trainable[0].device
        self.max_value = min(torch.finfo(dtype).max for dtype in dtypes)

    def same_as(self, other: "ParameterLayout") -> bool:
        return self.shared == other.shared and [*map(id, self.params)] == [*map(id, other.params)]

    def check_covers(self, losses: Mapping[str, Tensor], leave_out: Parameters) -> None:
        """Raises if a loss depends on a parameter that would silently get no gradient."""
        known = {*self.params, *_tensors(leave_out, "leave_out")}
        for name, loss in losses.items():
            for leaf in upstream_leaves([loss]):
                if isinstance(leaf, nn.Parameter) and leaf not in known:
                    raise ValueError(
                        f"the loss {name!r} depends on {_describe(leaf)} that is not in model, and "
                        "would get no gradient; pass [model, parameter], or name it in leave_out"
                    )

    def is_representable(self, flat: Float[Tensor, "columns"]) -> bool:
        """Whether each part is finite in its parameter's dtype."""
        if not flat.numel() or all(
            abs(x) < self.max_value for x in torch.stack(flat.aminmax()).tolist()
        ):
            return True
        pairs = zip(flat.split_with_sizes(self.sizes), self.params, strict=True)
        return bool(torch.stack([part.to(p.dtype).isfinite().all() for part, p in pairs]).all())

    def new_rows(self, count: int) -> Float[Tensor, "count columns"]:
        return torch.empty(count, sum(self.sizes), dtype=self.dtype, device=self.device)

    def flatten(self, grads: Sequence[Tensor | None], row: Float[Tensor, "columns"]) -> None:
        """Writes the gradients into `row`, with zeros for None."""
        zero, pairs = row.new_zeros(()), zip(grads, self.sizes, strict=True)
        torch.cat([zero.expand(n) if g is None else self._flat(g) for g, n in pairs], out=row)

    def add_to_grads(self, flat: Float[Tensor, "columns"], reached: Iterable[bool]) -> None:
        parts = flat.split_with_sizes(self.sizes)
        for param, part, touched in zip(self.params, parts, reached, strict=True):
            if not touched:
                continue
            if param.grad is None and self._can_use_view(param):
                param.grad = part.view_as(param)
                continue
            if param.grad is None or param.grad.is_sparse:
                param.grad = (
                    torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                )
            local = self._local(param.grad).detach()
            local.add_(part.view_as(local).to(local.device))

    def replicas(self, ranks: int) -> list[float]:
        """The number of ranks that hold a replica of each parameter's local shard."""
        params: list[Any] = self.params
        return [
            ranks
            / math.prod(
                p.device_mesh.size(dim)
                for dim, placement in enumerate(p.placements)
                if not placement.is_replicate()
            )
            for p in params
        ]

    def differentiate(self, loss: Tensor, keep_graph: bool) -> Sequence[Tensor | None]:
        if not self.sharded:
            return torch.autograd.grad(
                loss, self.params, retain_graph=keep_graph, allow_unused=True
            )
        # FSDP2 differentiates unsharded copies, and returns the reduced shards only through `.grad`.
        before = [param.grad for param in self.params]
        try:
            for param in self.params:
                param.grad = None
            loss.backward(retain_graph=keep_graph)
            return [param.grad for param in self.params]
        finally:
            for param, grad in zip(self.params, before, strict=True):
                param.grad = grad

    def _flat(self, grad: Tensor) -> Tensor:
        grad = grad.to_dense() if grad.is_sparse else self._local(grad)
        flat = grad if grad.ndim == 1 else grad.reshape(-1)
        return flat if flat.device == self.device else flat.to(self.device)

    def _local(self, tensor: Any) -> Tensor:
        local: Tensor = tensor.detach().to_local() if self.sharded else tensor
        return local

    def _can_use_view(self, param: Tensor) -> bool:
        matches = param.dtype == self.dtype and param.device == self.device
        return matches and param.is_contiguous() and not self.sharded


def _tensors(source: Any, argument: str) -> list[Tensor]:
    if isinstance(source, nn.Module):
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            if any(isinstance(one, fsdp.FullyShardedDataParallel) for one in source.modules()):
                raise TypeError(
                    f"{argument} is wrapped in FSDP1, which hides its gradients; use fully_shard"
                )
            # After a forward pass, the root module still exposes its unsharded parameters.
            for module in (one for one in source.modules() if isinstance(one, fsdp.FSDPModule)):
                module.reshard()
        return list(source.parameters())
    if isinstance(source, Tensor):
        return [source]
    items = source.values() if isinstance(source, Mapping) else source
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{argument} is a {type(source).__name__}; pass a module or its parameters")
    found = []
    for item in items:
        found += [item] if isinstance(item, Tensor) else _nested(item, argument)
    return list(dict.fromkeys(found))


def _describe(param: Tensor) -> str:
    """A parameter has no name of its own, so this looks for a variable or a module that holds it."""
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith("torch_impl."):
            for name, value in frame.f_locals.items():
                held = (
                    value.named_parameters(name)
                    if isinstance(value, nn.Module)
                    else [(name, value)]
                )
                if found := [path for path, one in held if one is param]:
                    return f"the parameter {found[0]}"
    return f"a parameter of shape {list(param.shape)}"


def _nested(item: Any, argument: str) -> list[Tensor]:
    if isinstance(item, nn.Module):
        return _tensors(item, argument)
    raise TypeError(f"{argument} holds a {type(item).__name__}; pass modules or their parameters()")


def _shared(shared: Parameters, given: list[Tensor]) -> list[Tensor]:
    chosen, known = _tensors(shared, "shared"), set(given)
    if unknown := [param for param in chosen if param not in known]:
        raise ValueError(
            f"shared holds a tensor of shape {list(unknown[0].shape)} that is not the model's"
        )
    trainable = [param for param in chosen if param.requires_grad]
    if not trainable:
        raise ValueError("shared has no parameter that requires a gradient")
    return trainable
