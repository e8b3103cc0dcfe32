"""The reference model's settings and slab groups."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ParamSpec, Self

from twinspec.checks import check_integer
from twinspec.memory import Port
from twinspec.optim import GroupRules, Rule, suggestion
from twinspec.training import TrainingSettings

P = ParamSpec("P")

NORM_EPSILON = 1e-6
ROTARY_BASE = 10_000.0
POSITION_STD = 0.5

# A slab's matrices that tensor parallelism shards by output features, and by input features.
COLUMN_PARALLEL = ("attn.q", "attn.k", "attn.v", "mlp.gate", "mlp.up")
ROW_PARALLEL = ("attn.out", "mlp.down")

VLM_RULES = GroupRules(
    [
        Rule("*norm", "norm"),
        Rule("{bias,gate_bias}$", "bias"),
        Rule("^vision_encoder", "vision"),
        Rule("^projector", "projector"),
        Rule("{memory,ports}", "memory"),
        *(Rule(role, role) for role in ("attn", "mlp", "embedding", "head")),
    ],
    slab="slabs.#",
    no_decay=("norm", "bias"),
    allow_unused=True,
)
"""Groups a `SlabVLM`'s parameters by slab and role, with no weight decay for norms and biases."""


@dataclass(frozen=True, kw_only=True)
class VLMSettings:
    """The sizes of a `SlabVLM`, which keeps them as its `settings`.

    Attributes:
        vocabulary: The number of tokens.
        width: The language model's hidden size, a multiple of `2 * heads`.
        slabs: The number of transformer blocks.
        heads: The number of attention heads, and of the `NeuralMemory`'s heads.
        image_size: The side of a square frame, in pixels. It is a multiple of `patch`.
        channels: The number of channels of a frame.
        patch: The side of a square patch, each of which becomes one position of the prefix.
        vision_width: The size of the vision encoder's features.
        memory: Whether to add a `NeuralMemory` to the last slab, and a `PortMemory` that the frames
            are written to and the text reads from.
        memory_chunk: The `NeuralMemory`'s chunk size.

    Examples:
        >>> from torch_impl.models import VLMSettings  # also in jax_impl.models
        >>> settings = VLMSettings(vocabulary=10, image_size=8, patch=2, slabs=2, memory=True)
        >>> settings.patches, settings.remembers(0), settings.remembers(1)
        (16, False, True)
        >>> settings.check_frames((5, 1, 8, 8))
        >>> settings.check_tensor_degree(3)
        Traceback (most recent call last):
        ValueError: tensor is 3; it must divide the model's 4 heads
        >>> settings, rest = VLMSettings.taken_from(10, {"width": 16, "z_weight": 0.1})
        >>> settings.width, rest
        (16, {'z_weight': 0.1})
    """

    vocabulary: int
    width: int = 64
    slabs: int = 2
    heads: int = 4
    image_size: int = 8
    channels: int = 1
    patch: int = 4
    vision_width: int = 64
    memory: bool = False
    memory_chunk: int = 16

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "memory":
                check_integer(name, value, 1)
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width is {self.width}; it must be a multiple of 2 * heads, {2 * self.heads}"
            )
        if self.image_size % self.patch:
            raise ValueError(
                f"image_size is {self.image_size}; it must be a multiple of patch, {self.patch}"
            )

    @classmethod
    def taken_from(cls, vocabulary: int, options: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Split `SlabVLM`'s keyword arguments into its sizes and its training settings.

        Args:
            vocabulary: The number of tokens.
            options: Any fields of `VLMSettings` and `TrainingSettings`.

        Returns:
            The sizes, and a dictionary of the options that belong to `TrainingSettings`.

        Raises:
            TypeError: For an option that belongs to neither.
        """
        own, others = ([field.name for field in fields(kind)] for kind in (cls, TrainingSettings))
        _check_option_names(options, own + others)
        sizes = {name: value for name, value in options.items() if name in own}
        training = {name: value for name, value in options.items() if name in others}
        return cls(vocabulary=vocabulary, **sizes), training

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """The shape `(C, H, W)` of one frame."""
        return self.channels, self.image_size, self.image_size

    @property
    def patches(self) -> int:
        """The number of patches in one frame."""
        return (self.image_size // self.patch) ** 2

    @property
    def head_width(self) -> int:
        """The size of one attention head."""
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        """The inner size of the MLPs and of the projector, `3 * width`."""
        return 3 * self.width

    @property
    def port_dim(self) -> int:
        """The size that the `PortMemory` projects each port to, `width // 2`."""
        return self.width // 2

    @property
    def ports(self) -> dict[str, Port]:
        """The `PortMemory`'s ports, "language" and "vision"."""
        return {"language": Port(self.width), "vision": Port(self.width, temporal=False)}

    def remembers(self, slab: int) -> bool:
        """Tell whether a slab has a `NeuralMemory`.

        Args:
            slab: Its index, from 0.

        Returns:
            True for the last slab of a model with `memory`.
        """
        return self.memory and slab == self.slabs - 1

    def check_frames(self, shape: tuple[int, ...]) -> None:
        """Raise a `ValueError` unless the frames have the shape `frame_shape`.

        Args:
            shape: The shape `(N, C, H, W)` of a stack of frames.
        """
        if tuple(shape[1:]) != self.frame_shape:
            raise ValueError(
                f"images has frames of shape {list(shape[1:])}; this model takes "
                f"{list(self.frame_shape)}, channels first"
            )

    def check_tensor_degree(self, degree: int) -> None:
        """Raise a `ValueError` unless the heads can be sharded evenly.

        Args:
            degree: The size of the mesh's tensor axis.
        """
        if self.heads % degree:
            raise ValueError(f"tensor is {degree}; it must divide the model's {self.heads} heads")


def unknown_token(token: int, vocabulary: int) -> ValueError:
    return ValueError(f"tokens holds {token}, outside the model's vocabulary of {vocabulary}")


def suggest_option_names(init: Callable[P, None]) -> Callable[P, None]:
    """Make `SlabVLM`'s constructor answer a mistyped keyword with the nearest valid one."""
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        _check_option_names(kwargs, known)
        init(*args, **kwargs)

    return checked


def _check_option_names(given: Iterable[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"SlabVLM has no option {unknown[0]!r}{suggestion(unknown[0], known)}")
