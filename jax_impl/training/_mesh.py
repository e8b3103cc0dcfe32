"""The device mesh, and the collectives between its processes."""

import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jax_impl.training._batches import Batch, complete_batch
from twinspec.training import AXES, DATA_AXES, Degrees, check_axes, micro_batches


class Parallelism(Degrees):
    """The degree of each kind of parallelism. The degrees must multiply to the number of devices.

    Args:
        replicate: The number of copies of the model, each with its own shard of the batch.
        shard: The number of shards of the batch whose devices also shard one copy of the model.
        context: The number of shards of a sequence.
        tensor: The number of shards of each matrix product.
        pipeline: The number of stages of the model.

    Examples:
        >>> import jax
        >>> from jax_impl.training import Parallelism
        >>> Parallelism(shard=4, tensor=2).shape(8)
        (1, 1, 4, 1, 2)
        >>> Parallelism().build_mesh(jax.devices()[:1]).axis_names
        ('pipeline', 'replicate', 'shard', 'context', 'tensor')
    """

    def build_mesh(self, devices: Sequence[Any] | None = None) -> Mesh:
        """Build the mesh. With several processes, call `jax.distributed.initialize` first.

        Args:
            devices: The devices to use. By default they are those of all processes.

        Returns:
            A mesh with the automatic axes "pipeline", "replicate", "shard", "context" and "tensor".

        Raises:
            ValueError: If the degrees do not multiply to the number of devices.
        """
        devices = jax.devices() if devices is None else devices
        return jax.make_mesh(
            self.shape(len(devices)), AXES, (AxisType.Auto,) * len(AXES), devices=devices
        )


def data_rank(mesh: Mesh | None) -> tuple[int, int]:
    """Find which shard of each batch this process loads.

    Args:
        mesh: The mesh from `Parallelism`. Without one, this process loads the whole batch.

    Returns:
        The index of its shard and the number of shards: a `SeededLoader`'s `rank` and `ranks`.

    Examples:
        >>> from jax_impl.training import data_rank
        >>> data_rank(None)
        (0, 1)
    """
    if mesh is None:
        return 0, 1
    groups = _process_groups(mesh)
    rank = next(rank for rank, group in enumerate(groups) if jax.process_index() in group)
    return rank, len(groups)


def broadcast_batch(batch: Any, mesh: Mesh | None) -> Any:
    """Give one batch to all processes that work on the same shard of the data.

    Among the processes whose devices differ only on the context, tensor and pipeline axes,
    the first sends its batch to the others. `Learner` calls it for you.

    Args:
        batch: Anything that pickles. On the receiving processes it is ignored, and may be None.
        mesh: The mesh from `Parallelism`, or None.

    Returns:
        The sender's batch, with its arrays as NumPy arrays. Where there is nothing to
        send, it is `batch` itself.

    Examples:
        >>> from jax_impl.training import Parallelism, broadcast_batch
        >>> import jax
        >>> mesh = Parallelism().build_mesh(jax.devices()[:1])
        >>> broadcast_batch({"name": "a"}, mesh)
        {'name': 'a'}
    """
    if mesh is None:
        return batch
    for group in _process_groups(mesh):
        if len(group) == 1:
            continue
        received = _broadcast_result(lambda batch=batch: jax.device_get(batch), group[0])  # type: ignore[misc]
        batch = received if jax.process_index() in group else batch
    return batch


def shard_batch(batch: Batch, mesh: Mesh | None) -> dict[str, Array]:
    """Join the processes' batches into global arrays that are sharded over the data axes.

    The batches may differ in size and in their keys: what is absent is padded and masked.
    `Learner` does this for you.

    Args:
        batch: This process's batch. Entries that are scalars or not numeric arrays are dropped.
        mesh: The mesh from `Parallelism`, or None for the default device.

    Returns:
        The global batch, with its masks filled in and a frame axis on its images.

    Examples:
        >>> import numpy as np
        >>> from jax_impl.training import shard_batch
        >>> batch = shard_batch({"tokens": np.array([[1, 2, 3]]), "name": "a"}, None)
        >>> {key: x.shape for key, x in batch.items()}
        {'attention_mask': (1, 3), 'mask': (1, 3), 'tokens': (1, 3)}
    """
    return {key: x[0] for key, x in shard_micro_batches([batch], mesh).items()}


def shard_micro_batches(batches: Batch | Sequence[Batch], mesh: Mesh | None) -> dict[str, Array]:
    """As `shard_batch`, stacked along a first axis."""
    parts = [complete_batch(jax.device_get(batch)) for batch in micro_batches(batches)]
    local = [{key: (x.shape, x.dtype) for key, x in part.items() if x.ndim} for part in parts]
    by_process = _all_gather_object(local) if mesh else [local]
    layouts = [layout for process in by_process for layout in process]
    local_shards = (
        math.prod(mesh.shape[axis] for axis in DATA_AXES) // data_rank(mesh)[1] if mesh else 1
    )
    rows = local_shards * math.ceil(
        max(1, *(layout["tokens"][0][0] for layout in layouts)) / local_shards
    )
    stacked = {}
    for key in sorted({key for layout in layouts for key in layout}):
        shapes, dtypes = zip(*(layout[key] for layout in layouts if key in layout), strict=True)
        first, *rest = np.max(shapes, axis=0)
        shape = max(map(len, by_process)), max(rows, first), *rest
        padded = np.zeros(shape, np.result_type(*dtypes))
        for index, part in enumerate(parts):
            if key in part:
                padded[index][tuple(slice(size) for size in part[key].shape)] = part[key]
        stacked[key] = padded
    if mesh is None:
        return dict(jax.device_put(stacked))
    sharding = NamedSharding(mesh, PartitionSpec(None, DATA_AXES))
    return {key: jax.make_array_from_process_local_data(sharding, x) for key, x in stacked.items()}


def on_rank_zero(function: Callable[[], Any]) -> Any:
    """Call it on process 0 after a barrier, and return or raise the same on every process."""
    if jax.process_count() == 1:
        return function()
    multihost_utils.sync_global_devices("gradtwin")
    return _broadcast_result(function, 0)


def _broadcast_result(function: Callable[[], Any], source: int) -> Any:
    """Errors are broadcast too, since a process that raised alone would leave the others waiting."""
    is_source, sent = jax.process_index() == source, b""
    if is_source:
        try:
            sent = pickle.dumps((function(), None))
        except Exception as error:
            sent = pickle.dumps((None, error))
    size = multihost_utils.broadcast_one_to_all(np.int32(len(sent)), is_source)
    received = multihost_utils.broadcast_one_to_all(_pad_bytes(sent, int(size)), is_source)
    result, failure = pickle.loads(received.astype(np.uint8))
    if failure is not None:
        raise failure
    return result


def _all_gather_object(local: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [local]
    sent = pickle.dumps(local)
    size = multihost_utils.process_allgather(np.int32(len(sent))).max()
    return [
        pickle.loads(row) for row in multihost_utils.process_allgather(_pad_bytes(sent, int(size)))
    ]


def _pad_bytes(data: bytes, size: int) -> Any:
    """Pad to a power of two, since each length compiles again. Pickle ignores the padding."""
    return np.frombuffer(data.ljust(1 << size.bit_length(), b"\0"), np.uint8)


def _process_groups(mesh: Mesh) -> list[tuple[int, ...]]:
    """For each shard of a batch, list the processes that work on it."""
    check_axes(mesh.axis_names)
    owners = np.vectorize(lambda device: device.process_index)(np.moveaxis(mesh.devices, 0, -1))
    rows = owners.reshape(math.prod(owners.shape[:2]), -1).tolist()
    groups = list(dict.fromkeys(tuple(sorted(set(row))) for row in rows))
    if sum(map(len, groups)) != len(set(owners.flat)):
        raise ValueError(
            "the mesh's tensor, context and pipeline axes cut through a process; their degrees must "
            "multiply to a divisor or a multiple of its number of devices"
        )
    return groups
