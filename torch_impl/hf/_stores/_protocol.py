"""What a store must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._settings import AttachSettings

# Gates and taps must travel about 1, and matrices far less. This factor lets one rate serve both.
GAIN = 16

Arrays = dict[str, Tensor]  # the first axis of each is the examples


class Supervision(NamedTuple):
    prompt: Bool[Tensor, "B T"]
    answers: Bool[Tensor, "B T"]
    image: Bool[Tensor, "B T"]


AuxiliaryLosses = Callable[[Supervision], dict[str, Float[Tensor, "B"]]]


class Store(nn.Module, ABC):
    """What it reads passes through a gate that starts at 0."""

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__()

    @abstractmethod
    def write(self, source: Source) -> Arrays: ...

    @abstractmethod
    def connect(self, call: Call, held: Arrays | None) -> AuxiliaryLosses:
        """Hook the reads in; `None` is an empty memory. The result can be called after the pass."""
