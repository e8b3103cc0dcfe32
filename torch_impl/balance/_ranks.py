"""The data-parallel ranks that share a step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torch_impl.devices import float64_device


class Ranks:
    """Collectives that do nothing in a single process.

    Without a `group` it is a DDP model's own, or else all processes.
    """

    def __init__(
        self, model: object, group: "dist.ProcessGroup | None", device: torch.device
    ) -> None:
        self.size, self._group, self._device = 1, group, device
        if dist.is_available() and dist.is_initialized():
            if group is None and isinstance(model, nn.Module):
                wrappers = (
                    one for one in model.modules() if isinstance(one, DistributedDataParallel)
                )
                self._group = next((wrapper.process_group for wrapper in wrappers), None)
            self.size = dist.get_world_size(self._group)

    def average_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor.div_(self.size), group=self._group)
        return tensor

    def sum(self, values: list[Any]) -> list[Any]:
        return self._reduce(values, "SUM")

    def max(self, values: list[Any]) -> list[Any]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: list[Any], operation: str) -> list[Any]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=float64_device(self._device))
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), group=self._group)
        return tensor.tolist()
