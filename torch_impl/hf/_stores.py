"""What the stores of either kind of memory must do, and the parts that both kinds use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._settings import AttachSettings
from torch_impl.memory import init_state, memory_scan

# Gates and taps must travel about 1, and matrices far less. This factor lets one rate serve both.
GAIN = 16
_CHUNK = 16
_MOST_OVERLAP = 1.5  # a chunk's step diverges past 2

Arrays = dict[str, Tensor]  # the first axis of each is the examples


class Supervision(NamedTuple):
    prompt: Bool[Tensor, "B T"]
    answers: Bool[Tensor, "B T"]
    image: Bool[Tensor, "B T"]
    labels: Int[Tensor, "B T"]


AuxiliaryLosses = Callable[[Supervision], dict[str, Float[Tensor, "B"]]]


class Stores(nn.ModuleDict, ABC):
    """Each writes a source into arrays. What it reads passes through a gate that starts at 0."""

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__()

    @abstractmethod
    def write(self, source: Source, held: dict[str, Arrays]) -> dict[str, Arrays]:
        """Write on into `held`. A store that it lacks is empty."""

    @abstractmethod
    def connect(self, call: Call, held: dict[str, Arrays]) -> AuxiliaryLosses:
        """Hook the reads in. The result can be called after the pass."""


def write_linear(
    keys: Float[Tensor, "B T dim"],
    values: Float[Tensor, "B T D"],
    rates: Float[Tensor, "B T"],
    mask: Bool[Tensor, "B T"],
    held: Arrays | None,
) -> Arrays:
    """The delta rule, into one matrix. A lone token at a rate of 1 is stored exactly."""
    blank = keys.new_zeros(len(keys), keys.shape[-1], values.shape[-1])
    state = init_state([blank if held is None else held["weights"].to(blank)])
    lr = _stable(rates * mask, keys) / 2
    _, state = memory_scan(
        keys, keys, values, state, lr=lr, momentum=0.0, decay=0.0, chunk_size=_CHUNK, mask=mask
    )
    return {"weights": state.weights[0]}


def _stable(rates: Float[Tensor, "B T"], keys: Float[Tensor, "B T dim"]) -> Float[Tensor, "B T"]:
    """Lowers the rates of keys that overlap within a chunk, by Gershgorin's bound on the step."""
    length, spare = rates.shape[1], -rates.shape[1] % _CHUNK
    chunks = F.pad(keys, (0, 0, 0, spare)).unflatten(1, (-1, _CHUNK))
    chunk_rates = F.pad(rates, (0, spare)).unflatten(1, (-1, _CHUNK, 1))
    overlap: Tensor = (chunks @ chunks.mT).abs() @ chunk_rates
    return rates / (overlap.flatten(1)[:, :length] / _MOST_OVERLAP).clamp(min=1)
