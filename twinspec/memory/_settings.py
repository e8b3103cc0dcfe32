"""The memories' settings, with their defaults."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from twinspec.checks import check_integer, check_number

CHUNK_SIZE = 64
PAIRS = 32
SLOTS = 64
SHARPNESS = 4.0  # the first value of the parameter
ADAPTER_RANK = 8
LOSS_WEIGHT = 0.05
LAYER_NORM_EPSILON = 1e-5
LENGTH_EPSILON = 1e-12  # under the root of a squared length, so that a zero vector has a gradient

# Before training, a `NeuralMemory` writes at half its top rate, with momentum 1/2, and forgets
# over some thousands of tokens.
GATE_BIASES = (0.0, 0.0, -8.0)


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """A `NeuralMemory`'s settings.

    Attributes:
        heads: Separate memories, each of width `dim / heads`.
        depth: The layers of each memory.
        hidden: Their inner width; by default four times a head's.
        conv_size: How many tokens the causal convolution sees.
        max_rate: A token's rate is at most `max_rate * (1 - momentum) / chunk_size`.
        momentum: If false, that gate is 0.
        decay: If false, that gate is 0.
        recompute: As in `memory_scan`.
        silu: Apply SiLU to q, k and v, and leave v at its length, as the Titans paper does.
    """

    dim: int
    heads: int = 1
    depth: int = 2
    chunk_size: int = CHUNK_SIZE
    hidden: int | None = None
    conv_size: int = 4
    max_rate: float = 0.5
    momentum: bool = True
    decay: bool = True
    recompute: bool = False
    silu: bool = False

    def __post_init__(self) -> None:
        for name in "dim", "heads", "chunk_size", "conv_size":
            check_integer(name, getattr(self, name), 1)
        check_number("max_rate", self.max_rate, zero=False)
        if self.dim % self.heads:
            raise ValueError(f"dim is {self.dim}; it must be a multiple of heads, {self.heads}")
        self.layers()

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def first_taps(self) -> tuple[float, float]:
        """Their mean and deviation. The mean makes a query resemble the keys just after its token."""
        return self.conv_size**-0.5, self.conv_size**-0.5 / 2

    @property
    def read_epsilon(self) -> float:
        """Of the reads' RMS norm. It is about the square of one token's write."""
        return (self.max_rate / self.chunk_size) ** 2 / self.head_dim

    def layers(self) -> list[tuple[tuple[int, int], float]]:
        return initial_layers(self.head_dim, self.depth, self.hidden)


def initial_layers(
    width: int, depth: int, hidden: int | None
) -> list[tuple[tuple[int, int], float]]:
    """Each layer's shape and initial deviation.

    A key of length 1 keeps about that length through each SiLU, which holds the inner loss's curvature
    near 2 at any width. The last layer starts small, so that what is written stands out.
    """
    check_integer("depth", depth, 1)
    hidden = 4 * width if hidden is None else hidden
    check_integer("hidden", hidden, 1)
    *inner, last = itertools.pairwise([width, *[hidden] * (depth - 1), width])
    return [*((shape, 2 / math.sqrt(hidden)) for shape in inner), (last, 0.01 / math.sqrt(width))]


@dataclass(frozen=True)
class Port:
    """One kind of features. A temporal port stores each one's successor, a static one each itself."""

    width: int
    temporal: bool = True

    def __post_init__(self) -> None:
        check_integer("a port's width", self.width, 1)

    def output_deviation(self, dim: int) -> float:
        """Gives the output projection a gain of `sqrt(width)` at most, so that a rate of 1 descends."""
        return 1 / (1 + math.sqrt(dim / self.width))


def check_ports(ports: Mapping[str, Port], dim: int) -> None:
    check_integer("dim", dim, 1)
    if not (
        isinstance(ports, Mapping) and ports and all(isinstance(p, Port) for p in ports.values())
    ):
        raise TypeError(f"ports is {ports!r}; pass a dictionary such as {{'language': Port(768)}}")


def check_adapter(
    layers: Mapping[str, tuple[int, int]], rank: int, rate: float, max_norm: float
) -> None:
    if not (isinstance(layers, Mapping) and layers):
        raise TypeError(f"layers is {layers!r}; pass a dictionary such as {{'mlp': (768, 768)}}")
    for name, widths in layers.items():
        if not (isinstance(widths, tuple | list) and len(widths) == 2):
            raise TypeError(f"layer {name!r} is {widths!r}; pass its input and output widths")
        for width in widths:
            check_integer(f"a width of layer {name!r}", width, 1)
    check_integer("rank", rank, 1)
    check_number("rate", rate, zero=False)
    check_number("max_norm", max_norm, zero=False)
