"""A checkpoint's arrays, through torch.distributed.checkpoint."""

import pickle
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import CheckpointException, FileSystemReader  # type: ignore[attr-defined]
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_impl.training._mesh import rank_and_world_size
from twinspec.optim import plain_name


class Arrays(NamedTuple):
    """The parts of a run that are not JSON data."""

    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None

    def describe(self) -> dict[str, str]:
        """Describe what must be the same for a checkpoint to load. The keys are stored in it."""
        weights = get_model_state_dict(self.model).items()
        description = {
            name: f"{x.dtype}{list(x.shape)}" for name, x in weights if isinstance(x, Tensor)
        }
        names = {param: plain_name(name) for name, param in self.model.named_parameters()}
        for number, group in enumerate(self.optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                description[f"the place of {names.get(param)}"] = (
                    f"{index} in group {group.get('name', number)}"
                )
        return description | {
            f"the {name}": type(getattr(self, name)).__name__ for name in ("optimizer", "scheduler")
        }

    def write(self, path: Path) -> None:
        rank, _ = rank_and_world_size()
        # `get_optimizer_state_dict` would drop the moments of parameters that are still frozen.
        saved = self.optimizer.state_dict()
        entries = {
            (index, key): x for index, state in saved["state"].items() for key, x in state.items()
        }
        moments = {
            f"moment/{index}/{key}": x
            for (index, key), x in entries.items()
            if isinstance(x, Tensor)
        }
        non_tensors = {key: x for key, x in entries.items() if not isinstance(x, Tensor)}
        schedule = self.scheduler and self.scheduler.state_dict()
        weights = get_model_state_dict(self.model)
        rank_local = {name: weights[name] for name in self._rank_local(weights)}
        pickles = {
            f"own/{rank}": pickle.dumps(rank_local),
            "rates": pickle.dumps((saved["param_groups"], non_tensors, schedule)),
            f"random/{rank}": pickle.dumps(_random_state()),
        }
        with _translate_errors():
            save({"model": weights} | moments | pickles, checkpoint_id=path)

    def read(self, path: Path) -> None:
        """A rank that the saved run did not have keeps its random state, and gets rank 0's buffers."""
        rank, _ = rank_and_world_size()
        stored = FileSystemReader(path).read_metadata().state_dict_metadata
        random_key = f"random/{rank}"
        local_key = next((name for name in (f"own/{rank}", "own/0") if name in stored), "")
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        moments = {name: name.split("/", 2)[1:] for name in stored if name.startswith("moment/")}
        state: dict[str, Any] = {"model": get_model_state_dict(self.model)}
        if local_key:
            for name in self._rank_local(state["model"]):
                del state["model"][name]
        state |= {name: b"" for name in ("rates", random_key, local_key) if name in stored}
        for name, (index, _key) in moments.items():
            state[name] = _empty_moment(stored[name], params[int(index)])
        with _translate_errors():
            load(state, checkpoint_id=path)

        rank_local = pickle.loads(state[local_key]) if local_key else {}
        set_model_state_dict(self.model, state["model"] | rank_local)
        groups, entries, schedule = pickle.loads(state["rates"])
        entries |= {(int(index), key): state[name] for name, (index, key) in moments.items()}
        by_param: dict[int, dict[str, Any]] = {}
        for (index, key), value in entries.items():
            by_param.setdefault(index, {})[key] = value
        self.optimizer.load_state_dict({"state": by_param, "param_groups": groups})
        if self.scheduler:
            self.scheduler.load_state_dict(schedule)
        if random_key in state:
            _set_random_state(*pickle.loads(state[random_key]))

    def _rank_local(self, weights: dict[str, Any]) -> list[str]:
        """Name the buffers and the extra state, which each rank saves for itself.

        torch.distributed.checkpoint would take each buffer from any rank, and would read only
        those keys of an extra state that the new model already has.
        """
        parameters = {plain_name(n) for n, _ in self.model.named_parameters(remove_duplicate=False)}
        return [
            name
            for name, value in weights.items()
            if plain_name(name) not in parameters and not isinstance(value, DTensor)
        ]


def _empty_moment(stored: Any, param: Tensor) -> Tensor:
    """Allocate a tensor to load a moment into, sharded as its parameter is."""
    if stored.size == param.shape:
        return torch.empty_like(param, dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype)


def _random_state() -> tuple[Any, ...]:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda  # noqa: NPY002


def _set_random_state(python: Any, numpy: Any, cpu: Tensor, cuda: Tensor | None) -> None:
    random.setstate(python)
    np.random.set_state(numpy)  # noqa: NPY002
    torch.set_rng_state(cpu)
    if cuda is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(cuda)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise the lowest rank's cause in place of a `CheckpointException`, which is no `Exception`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            while not isinstance(cause, OSError | KeyboardInterrupt) and cause.__context__:
                cause = cause.__context__
            if isinstance(cause, KeyboardInterrupt):
                raise KeyboardInterrupt from error
            raise OSError(f"{cause} (rank {rank})") from error
