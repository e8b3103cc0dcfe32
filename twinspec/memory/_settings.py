"""The memories' settings, with their defaults."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from twinspec.checks import check_integer, check_number

CHUNK_SIZE = 64
"""The default number of tokens that take their gradients at the same weights."""
PAIRS = 32
"""The default limit on the pairs that a `PortMemory` writes from each port."""
SLOTS = 64
"""A `SlotReader`'s default number of slots."""
SHARPNESS = 4.0
"""The initial value of a `SlotReader`'s `sharpness`."""
ADAPTER_RANK = 8
"""An `EpisodicAdapter`'s default rank."""
LOSS_WEIGHT = 0.05
"""The default weight of the memory's losses in `joint_loss`."""
LAYER_NORM_EPSILON = 1e-5
"""Added to the variance in a `PortMemory`'s layer norm."""
LENGTH_EPSILON = 1e-12
"""Added to a squared length before its root is taken, so that a zero vector has a finite gradient."""

MAX_GRADIENT = 32.0
"""The `max_gradient` of a `NeuralMemory`'s scan. Ordinary gradients are several times shorter."""

# An untrained `NeuralMemory` writes at half its maximum learning rate, with momentum 1/2, and forgets
# over a few thousand tokens.
GATE_BIASES = (0.0, 0.0, -8.0)
"""The initial biases of the gates for the learning rate, the momentum and the decay."""


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """The arguments of a `NeuralMemory`, which keeps them as `settings`.

    Attributes:
        dim: The width of the input and the output.
        heads: The number of independent memories, each of width `dim / heads`.
        depth: The number of layers of each memory.
        chunk_size: How many tokens take their gradients at the same weights.
        hidden: The width of a memory's hidden layers. It defaults to `4 * dim / heads`.
        conv_size: How many tokens the causal convolution sees.
        max_rate: Bounds each write's learning rate, at `max_rate * (1 - momentum) / chunk_size`.
        momentum: Whether the writes have momentum. If false, that gate is 0.
        decay: Whether the memory forgets. If false, that gate is 0.
        recompute: Whether to save memory in the backward pass by recomputing, as in `memory_scan`.
        silu: Whether to apply SiLU to q, k and v and leave v unnormalized, as the Titans paper does.

    Raises:
        ValueError: If `dim` is not a multiple of `heads`, or a size or `max_rate` is not positive.

    Examples:
        >>> from torch_impl.memory import LayerSettings  # or jax_impl.memory
        >>> settings = LayerSettings(dim=32, heads=2, depth=3)
        >>> settings.head_dim, [shape for shape, _ in settings.layers()]
        (16, [(16, 64), (64, 64), (64, 16)])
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
        """The width of one head, `dim / heads`."""
        return self.dim // self.heads

    @property
    def first_taps(self) -> tuple[float, float]:
        """The mean and standard deviation that the convolution's taps are initialized with."""
        # A positive mean makes a query resemble the keys just after earlier occurrences of its token.
        # Without it and the tied key projection, associative recall is at chance for hundreds of steps.
        return self.conv_size**-0.5, self.conv_size**-0.5 / 2

    @property
    def read_epsilon(self) -> float:
        """The epsilon of the reads' RMS norm, which is about the mean square of one token's write."""
        return (self.max_rate / self.chunk_size) ** 2 / self.head_dim

    def layers(self) -> list[tuple[tuple[int, int], float]]:
        """Describes the layers of one head's memory.

        Returns:
            For each layer, its `(d_in, d_out)` and the standard deviation of its initial weights.
        """
        return initial_layers(self.head_dim, self.depth, self.hidden)


def initial_layers(
    width: int, depth: int, hidden: int | None
) -> list[tuple[tuple[int, int], float]]:
    """Each memory layer's `(d_in, d_out)`, and the standard deviation of its initial weights.

    A key of length 1 keeps about that length through each SiLU, which holds the inner loss's curvature
    near 2 at any width. The last layer starts small, so that what is written dominates the reads.
    """
    check_integer("depth", depth, 1)
    hidden = 4 * width if hidden is None else hidden
    check_integer("hidden", hidden, 1)
    *inner, last = itertools.pairwise([width, *[hidden] * (depth - 1), width])
    return [*((shape, 2 / math.sqrt(hidden)) for shape in inner), (last, 0.01 / math.sqrt(width))]


@dataclass(frozen=True)
class Port:
    """One kind of features that a `PortMemory` stores.

    Attributes:
        width: The features' width.
        temporal: If true, each feature is stored as the key to the next one, as suits text. If false,
            it is stored as the key to itself, as suits image patches.

    Examples:
        >>> from torch_impl.memory import Port  # or jax_impl.memory
        >>> vision = Port(32, temporal=False)
        >>> round(vision.output_deviation(128), 3)
        0.333
    """

    width: int
    temporal: bool = True

    def __post_init__(self) -> None:
        check_integer("a port's width", self.width, 1)

    def output_deviation(self, dim: int) -> float:
        """Computes the standard deviation that the port's output projection is initialized with.

        It holds the projection's gain to about `sqrt(width)`, so that a write with a learning rate of 1
        lowers the error.

        Args:
            dim: The memory's width.

        Returns:
            `1 / (1 + sqrt(dim / width))`.
        """
        return 1 / (1 + math.sqrt(dim / self.width))


def check_ports(ports: Mapping[str, Port], dim: int) -> None:
    """Checks a `PortMemory`'s arguments."""
    check_integer("dim", dim, 1)
    if not (
        isinstance(ports, Mapping) and ports and all(isinstance(p, Port) for p in ports.values())
    ):
        raise TypeError(f"ports is {ports!r}; pass a dictionary such as {{'language': Port(768)}}")


def check_adapter(
    layers: Mapping[str, tuple[int, int]], rank: int, rate: float, max_norm: float
) -> None:
    """Checks an `EpisodicAdapter`'s arguments."""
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
