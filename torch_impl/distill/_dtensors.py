"""Turns a call on `DTensor`s into one on this rank's parts, and its results back."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_impl.distill._shards import Division, VocabularyShard, reduce_, with_summed_gradient
from twinspec.distill import BucketLossOutput, LossSettings, MarkovBias, TeacherTopK


def divided_loss(
    loss: Callable[..., BucketLossOutput[Tensor]], arrays: dict[str, Any], settings: LossSettings
) -> BucketLossOutput[Tensor]:
    """A plain tensor counts as whole, and as the same on every rank."""
    hidden, head, teacher, markov = (arrays[x] for x in ("hidden", "head", "teacher", "markov"))
    layout = _Layout(hidden, head)
    if layout.shard and settings.backend == "triton":
        raise ValueError("backend is 'triton', which takes no sharded vocabulary; pass 'torch'")
    arrays = arrays | {"weights": layout.whole(arrays["weights"]).expand(hidden.shape[:-1])}
    local = {
        name: layout.by_batch(arrays[name]) for name in ("hidden", "labels", "mask", "weights")
    }
    local |= {name: layout.by_token(arrays[name]) for name in ("head", "bias")}
    local["normalizer"] = layout.whole(arrays["normalizer"])
    local["teacher"] = teacher and TeacherTopK(*map(layout.by_batch, teacher))
    local["markov"] = markov and MarkovBias(
        layout.whole(markov.embed), layout.by_token(markov.proj), layout.by_batch(markov.previous)
    )
    layout.check_parts(local["hidden"].device)
    out = loss(**local, settings=settings, division=layout.division)
    return BucketLossOutput(*map(layout.joined, out)) if isinstance(hidden, DTensor) else out


class _Layout:
    """Each mesh axis divides the vocabulary, or else the batch, or nothing. Any other is gathered."""

    def __init__(self, hidden: Tensor, head: Tensor) -> None:
        meshes = {x.device_mesh for x in (hidden, head) if isinstance(x, DTensor)}
        if len(meshes) != 1:
            raise ValueError(
                "hidden and head lie on different meshes; put both on one"
                if meshes
                else "an argument is a DTensor, but neither hidden nor head is; pass its full_tensor()"
            )
        self._mesh = mesh = meshes.pop()
        self._whole: list[Placement] = [Replicate()] * mesh.ndim
        of_head, of_hidden = (getattr(x, "placements", self._whole) for x in (head, hidden))
        self._tokens = [how if _divides(how, 1) else Replicate() for how in of_head]
        self._rows = [
            how if _divides(how, hidden.ndim - 1) and other.is_replicate() else Replicate()
            for how, other in zip(of_hidden, self._tokens, strict=True)
        ]
        self._batch = hidden.shape[:-1]
        self._misfits = False
        own = self._own(head, self._tokens)
        self._token_span = self._spans(own, self._tokens, 1)[0]
        self._row_spans = self._spans(self._own(hidden, self._rows), self._rows, len(self._batch))
        start, stop, widest = self._token_span
        groups = self._groups(self._tokens)
        self.shard = VocabularyShard(start, stop, head.shape[0], widest, groups) if groups else None
        batch = self._groups(self._rows)
        copies = [mesh.get_group(axis) for axis in range(mesh.ndim) if mesh.size(axis) > 1]
        self.division = Division(self.shard, batch, tuple(x for x in copies if x not in batch))

    def whole(self, tensor: Any) -> Any:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def by_batch(self, tensor: Any) -> Any:
        return self._part(tensor, self._rows, self._row_spans)

    def by_token(self, tensor: Any) -> Any:
        return self._part(tensor, self._tokens, [self._token_span])

    def check_parts(self, device: torch.device) -> None:
        """Raises on every rank, if any has met a part of the wrong size."""
        groups = (*self.division.batch, *self.division.copies)
        if reduce_(torch.tensor(int(self._misfits), device=device), groups):
            raise ValueError(
                "a DTensor's shards have other sizes than hidden's or head's; shard them alike"
            )

    def joined(self, local: Tensor) -> Tensor:
        """A scalar is the same on all ranks, and anything else is laid out as the batch is."""
        shape, placements = (self._batch, self._rows) if local.ndim else (local.shape, self._whole)
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(local, self._mesh, placements, shape=shape, stride=stride)

    def _part(self, tensor: Any, placements: list[Placement], spans: list[tuple[int, ...]]) -> Any:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            index = tuple(slice(start, stop) for start, stop, _ in spans)
            return with_summed_gradient(tensor, self._groups(placements))[index]
        local = self._own(tensor, placements)
        sizes = tuple(stop - start for start, stop, _ in spans)
        self._misfits |= sizes != local.shape[: len(spans)]
        return local

    def _own(self, tensor: Tensor, placements: list[Placement]) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if tensor.device_mesh != self._mesh:
            raise ValueError(
                "a DTensor lies on another mesh than hidden and head; pass its full_tensor()"
            )
        is_placed = list(tensor.placements) == placements
        return (tensor if is_placed else tensor.redistribute(placements=placements)).to_local()

    def _spans(
        self, local: Tensor, placements: list[Placement], axes: int
    ) -> list[tuple[int, ...]]:
        """Along each leading axis: where this rank's part starts and stops, and the longest part.

        The sizes are asked for, since shards may be ragged.
        """
        spans: list[tuple[int, ...]] = []
        for axis, size in enumerate(local.shape[:axes]):
            start, (length, longest) = 0, (size, size)
            for dim in reversed([d for d, how in enumerate(placements) if how.is_shard(axis)]):
                table = torch.zeros(self._mesh.size(dim), 2, dtype=torch.long, device=local.device)
                table[rank := self._mesh.get_local_rank(dim)] = table.new_tensor([length, longest])
                dist.all_reduce(table, group=self._mesh.get_group(dim))
                lengths, longests = table.T.tolist()
                start, length, longest = start + sum(lengths[:rank]), sum(lengths), max(longests)
            spans.append((start, start + size, longest))
        return spans

    def _groups(self, placements: list[Placement]) -> tuple[Any, ...]:
        dims = (dim for dim, how in enumerate(placements) if how.is_shard())
        return tuple(self._mesh.get_group(dim) for dim in dims if self._mesh.size(dim) > 1)


def _divides(how: Placement, leading_axes: int) -> bool:
    return type(how) is Shard and how.dim < leading_axes
