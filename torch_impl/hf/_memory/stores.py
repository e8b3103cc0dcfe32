"""The interface of the stores, and the code that both kinds of recall share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._memory.passes import DecoderCall, SourceBatch
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.memory import init_state, memory_scan

# Training must move gates and convolution taps by about 1, and matrices by far less. Multiplying the
# former by this gain lets one learning rate serve both.
GAIN = 16
_CHUNK_SIZE = 16
_MAX_OVERLAP = 1.5  # a chunk's update diverges above 2

Arrays = dict[str, Tensor]  # one store's tensors by name, each with a leading batch axis


class Supervision(NamedTuple):
    """A batch's labels, and masks of its prompt, answer and image positions."""

    prompt: Bool[Tensor, "B T"]
    answers: Bool[Tensor, "B T"]
    image: Bool[Tensor, "B T"]
    labels: Int[Tensor, "B T"]


AuxiliaryLosses = Callable[[Supervision], dict[str, Float[Tensor, "B"]]]


class Stores(nn.ModuleDict, ABC):
    """The stores of one model. Each writes to tensors, and reads through a gate that starts at 0."""

    def __init__(self, layout: ModelLayout, settings: AttachSettings) -> None:
        super().__init__()

    @abstractmethod
    def write(self, source: SourceBatch, stored: dict[str, Arrays]) -> dict[str, Arrays]:
        """Returns `stored` with the source added. A store that `stored` lacks starts empty."""

    @abstractmethod
    def connect(self, call: DecoderCall, stored: dict[str, Arrays]) -> AuxiliaryLosses:
        """Hooks the reads into the model. Call the result after the forward pass to get the losses."""


def write_linear(
    keys: Float[Tensor, "B T dim"],
    values: Float[Tensor, "B T D"],
    rates: Float[Tensor, "B T"],
    mask: Bool[Tensor, "B T"],
    stored: Arrays | None,
) -> Arrays:
    """Writes to one matrix by the delta rule. A single pair at a rate of 1 is stored exactly."""
    zeros = keys.new_zeros(len(keys), keys.shape[-1], values.shape[-1])
    state = init_state([zeros if stored is None else stored["weights"].to(zeros)])
    lr = _clip_rates(rates * mask, keys) / 2
    _, state = memory_scan(
        keys, keys, values, state, lr=lr, momentum=0.0, decay=0.0, chunk_size=_CHUNK_SIZE, mask=mask
    )
    return {"weights": state.weights[0]}


def _clip_rates(
    rates: Float[Tensor, "B T"], keys: Float[Tensor, "B T dim"]
) -> Float[Tensor, "B T"]:
    """Lowers the learning rates of keys that overlap within a chunk, by Gershgorin's bound."""
    length, padding = rates.shape[1], -rates.shape[1] % _CHUNK_SIZE
    chunks = F.pad(keys, (0, 0, 0, padding)).unflatten(1, (-1, _CHUNK_SIZE))
    chunk_rates = F.pad(rates, (0, padding)).unflatten(1, (-1, _CHUNK_SIZE, 1))
    overlap: Tensor = (chunks @ chunks.mT).abs() @ chunk_rates
    return rates / (overlap.flatten(1)[:, :length] / _MAX_OVERLAP).clamp(min=1)
