"""The device mesh, and the exchanges between its processes."""

import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jax_impl.training._batches import Batch, completed
from twinspec.training import AXES, DATA_AXES, Degrees, check_axes, micro_batches


class Parallelism(Degrees):
    """The degrees `replicate`, `shard`, `context`, `tensor` and `pipeline`, each 1 by default."""

    def build_mesh(self, devices: Sequence[Any] | None = None) -> Mesh:
        """By default over all devices. With several processes, after `jax.distributed.initialize`."""
        devices = jax.devices() if devices is None else devices
        return jax.make_mesh(
            self.shape(len(devices)), AXES, (AxisType.Auto,) * len(AXES), devices=devices
        )


def data_rank(mesh: Mesh | None) -> tuple[int, int]:
    """Which share of a batch this process takes, and of how many: a loader's `rank` and `ranks`."""
    if mesh is None:
        return 0, 1
    teams = _teams(mesh)
    return next(rank for rank, team in enumerate(teams) if jax.process_index() in team), len(teams)


def broadcast_batch(batch: Any, mesh: Mesh | None) -> Any:
    """The batch of the first process among those whose devices differ only on the other than data axes.

    It may be anything that pickles. The other processes' own batches are not looked at, and may be None.
    """
    for team in (team for team in (_teams(mesh) if mesh else ()) if len(team) > 1):
        received = _from_process(lambda batch=batch: jax.device_get(batch), team[0])  # type: ignore[misc]
        batch = received if jax.process_index() in team else batch
    return batch


def shard_batch(batch: Batch, mesh: Mesh | None) -> dict[str, Array]:
    """Join the processes' shares into global arrays, divided over the data axes. Strings are dropped.

    Shares may differ in size, and in which keys they hold: what is absent is padded and masked.
    """
    return {key: x[0] for key, x in shard_micro_batches([batch], mesh).items()}


def shard_micro_batches(batches: Batch | Sequence[Batch], mesh: Mesh | None) -> dict[str, Array]:
    """As `shard_batch`, stacked along a first axis."""
    parts = [completed(jax.device_get(batch)) for batch in micro_batches(batches)]
    own = [{key: (x.shape, x.dtype) for key, x in part.items() if x.ndim} for part in parts]
    everyone = _gather(own) if mesh else [own]
    layouts = [layout for process in everyone for layout in process]
    local_shares = (
        math.prod(mesh.shape[axis] for axis in DATA_AXES) // data_rank(mesh)[1] if mesh else 1
    )
    rows = local_shares * math.ceil(
        max(1, *(layout["tokens"][0][0] for layout in layouts)) / local_shares
    )
    stacked = {}
    for key in sorted({key for layout in layouts for key in layout}):
        shapes, dtypes = zip(*(layout[key] for layout in layouts if key in layout), strict=True)
        first, *rest = np.max(shapes, axis=0)
        room = np.zeros((max(map(len, everyone)), max(rows, first), *rest), np.result_type(*dtypes))
        for index, part in ((index, part) for index, part in enumerate(parts) if key in part):
            room[index][tuple(slice(size) for size in part[key].shape)] = part[key]
        stacked[key] = room
    if mesh is None:
        return dict(jax.device_put(stacked))
    sharding = NamedSharding(mesh, PartitionSpec(None, DATA_AXES))
    return {key: jax.make_array_from_process_local_data(sharding, x) for key, x in stacked.items()}


def on_first(function: Callable[[], Any]) -> Any:
    """Call it on the first process once all have arrived, and return or raise the same on all."""
    if jax.process_count() == 1:
        return function()
    multihost_utils.sync_global_devices("gradtwin")
    return _from_process(function, 0)


def _teams(mesh: Mesh) -> list[tuple[int, ...]]:
    """For each share of a batch, the processes that work on it."""
    check_axes(mesh.axis_names)
    owners = np.vectorize(lambda device: device.process_index)(np.moveaxis(mesh.devices, 0, -1))
    rows = owners.reshape(math.prod(owners.shape[:2]), -1).tolist()
    teams = list(dict.fromkeys(tuple(sorted(set(row))) for row in rows))
    if sum(map(len, teams)) != len(set(owners.flat)):
        raise ValueError(
            "the mesh's tensor, context and pipeline axes cut through a process; their degrees must "
            "multiply to a divisor or a multiple of its number of devices"
        )
    return teams


def _from_process(function: Callable[[], Any], source: int) -> Any:
    """An error travels like a result, since a process that raised alone would leave the others waiting."""
    is_source, sent = jax.process_index() == source, b""
    if is_source:
        try:
            sent = pickle.dumps((function(), None))
        except Exception as error:
            sent = pickle.dumps((None, error))
    size = multihost_utils.broadcast_one_to_all(np.int32(len(sent)), is_source)
    result, failure = pickle.loads(
        multihost_utils.broadcast_one_to_all(_padded(sent, int(size)), is_source).astype(np.uint8)
    )
    if failure is not None:
        raise failure
    return result


def _gather(own: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [own]
    sent = pickle.dumps(own)
    size = multihost_utils.process_allgather(np.int32(len(sent))).max()
    return [
        pickle.loads(row) for row in multihost_utils.process_allgather(_padded(sent, int(size)))
    ]


def _padded(data: bytes, size: int) -> Any:
    """To a power of two, since each length compiles anew. Pickle ignores what follows its end."""
    return np.frombuffer(data.ljust(1 << size.bit_length(), b"\0"), np.uint8)
