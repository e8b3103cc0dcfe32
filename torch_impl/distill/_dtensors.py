"""Turns a call on `DTensor`s into one on this rank's shards, and assembles the results."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_impl.distill._shards import Layout, VocabularyShard, all_reduce_, with_summed_gradient
from twinspec.distill import BucketLossOutput, LossSettings, MarkovBias, TeacherTopK, every_result


def sharded_loss(
    local_loss: Callable[..., BucketLossOutput[Tensor]],
    arrays: dict[str, Any],
    settings: LossSettings,
) -> BucketLossOutput[Tensor]:
    """Runs `local_loss` on this rank's shards. A plain tensor counts as replicated."""
    hidden, head, teacher, markov = (arrays[x] for x in ("hidden", "head", "teacher", "markov"))
    sharder = _Sharder(hidden, head)
    if sharder.layout.vocabulary and settings.backend == "triton":
        raise ValueError("backend is 'triton', which takes no sharded vocabulary; pass 'torch'")
    arrays = arrays | {"weights": sharder.replicated(arrays["weights"]).expand(hidden.shape[:-1])}
    local = {
        name: sharder.by_batch(arrays[name]) for name in ("hidden", "labels", "mask", "weights")
    }
    local |= {name: sharder.by_token(arrays[name]) for name in ("head", "bias")}
    local["normalizer"] = sharder.replicated(arrays["normalizer"])
    local["teacher"] = teacher and TeacherTopK(*map(sharder.by_batch, teacher))
    local["markov"] = markov and MarkovBias(
        sharder.replicated(markov.embed),
        sharder.by_token(markov.proj),
        sharder.by_batch(markov.previous),
    )
    sharder.check_sizes(local["hidden"].device)
    out = local_loss(**local, settings=settings, layout=sharder.layout)
    if not isinstance(hidden, DTensor):
        return out
    return BucketLossOutput(*map(sharder.to_dtensor, every_result(out)))


class _Sharder:
    """Each mesh axis shards the vocabulary, or else the batch. Any other placement is replicated."""

    def __init__(self, hidden: Tensor, head: Tensor) -> None:
        meshes = {x.device_mesh for x in (hidden, head) if isinstance(x, DTensor)}
        if len(meshes) != 1:
            raise ValueError(
                "hidden and head are on different meshes; put both on one"
                if meshes
                else "an argument is a DTensor, but neither hidden nor head is; pass its full_tensor()"
            )
        self._mesh = mesh = meshes.pop()
        self._replicated: list[Placement] = [Replicate()] * mesh.ndim
        self._by_token = [
            placement if _shards_leading_axis(placement, 1) else Replicate()
            for placement in getattr(head, "placements", self._replicated)
        ]
        hidden_placements = getattr(hidden, "placements", self._replicated)
        self._by_batch = [
            placement
            if _shards_leading_axis(placement, hidden.ndim - 1) and by_token.is_replicate()
            else Replicate()
            for placement, by_token in zip(hidden_placements, self._by_token, strict=True)
        ]
        self._batch_shape = hidden.shape[:-1]
        self._has_wrong_size = False
        local_head = self._to_local(head, self._by_token)
        self._token_span = self._spans(local_head, self._by_token, 1)[0]
        local_hidden = self._to_local(hidden, self._by_batch)
        self._batch_spans = self._spans(local_hidden, self._by_batch, len(self._batch_shape))
        start, stop, max_size = self._token_span
        groups = self._groups(self._by_token)
        shard = VocabularyShard(start, stop, head.shape[0], max_size, groups) if groups else None
        batch = self._groups(self._by_batch)
        all_groups = [mesh.get_group(axis) for axis in range(mesh.ndim) if mesh.size(axis) > 1]
        self.layout = Layout(batch, shard, tuple(x for x in all_groups if x not in batch))

    def replicated(self, tensor: Any) -> Any:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def by_batch(self, tensor: Any) -> Any:
        return self._local_shard(tensor, self._by_batch, self._batch_spans)

    def by_token(self, tensor: Any) -> Any:
        return self._local_shard(tensor, self._by_token, [self._token_span])

    def check_sizes(self, device: torch.device) -> None:
        """Raises on every rank if any of them has a shard of the wrong size."""
        groups = (*self.layout.batch, *self.layout.replicas)
        if all_reduce_(torch.tensor(int(self._has_wrong_size), device=device), groups):
            raise ValueError(
                "a DTensor's shards have other sizes than hidden's or head's; shard them alike"
            )

    def to_dtensor(self, local: Tensor) -> Tensor:
        """A scalar is replicated, and any other result is sharded like the batch."""
        shape, placements = (
            (self._batch_shape, self._by_batch) if local.ndim else (local.shape, self._replicated)
        )
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(local, self._mesh, placements, shape=shape, stride=stride)

    def _local_shard(
        self, tensor: Any, placements: list[Placement], spans: list[tuple[int, ...]]
    ) -> Any:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            index = tuple(slice(start, stop) for start, stop, _ in spans)
            return with_summed_gradient(tensor, self._groups(placements))[index]
        local = self._to_local(tensor, placements)
        sizes = tuple(stop - start for start, stop, _ in spans)
        self._has_wrong_size |= sizes != local.shape[: len(spans)]
        return local

    def _to_local(self, tensor: Tensor, placements: list[Placement]) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if tensor.device_mesh != self._mesh:
            raise ValueError(
                "a DTensor is on another mesh than hidden and head; pass its full_tensor()"
            )
        is_placed = list(tensor.placements) == placements
        return (tensor if is_placed else tensor.redistribute(placements=placements)).to_local()

    def _spans(
        self, local: Tensor, placements: list[Placement], axes: int
    ) -> list[tuple[int, ...]]:
        """Returns this rank's start and stop, and the largest shard's size, along each leading axis.

        The ranks exchange their sizes, since shards may be uneven.
        """
        spans: list[tuple[int, ...]] = []
        for axis, size in enumerate(local.shape[:axes]):
            start, length, longest = 0, size, size
            dims = [dim for dim, placement in enumerate(placements) if placement.is_shard(axis)]
            for dim in reversed(dims):
                table = torch.zeros(self._mesh.size(dim), 2, dtype=torch.long, device=local.device)
                table[rank := self._mesh.get_local_rank(dim)] = table.new_tensor([length, longest])
                dist.all_reduce(table, group=self._mesh.get_group(dim))
                lengths, maxima = table.T.tolist()
                start, length, longest = start + sum(lengths[:rank]), sum(lengths), max(maxima)
            spans.append((start, start + size, longest))
        return spans

    def _groups(self, placements: list[Placement]) -> tuple[Any, ...]:
        dims = (dim for dim, placement in enumerate(placements) if placement.is_shard())
        return tuple(self._mesh.get_group(dim) for dim in dims if self._mesh.size(dim) > 1)


def _shards_leading_axis(placement: Placement, leading_axes: int) -> bool:
    return type(placement) is Shard and placement.dim < leading_axes
