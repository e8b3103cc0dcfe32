"""The reference model's settings and slab groups."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from twinspec.checks import check_integer
from twinspec.memory import Port
from twinspec.optim import GroupRules, Rule, suggestion
from twinspec.training import TrainingSettings

NORM_EPSILON = 1e-6
ROTARY_BASE = 10_000.0
POSITION_DEVIATION = 0.5

# A slab's matrices, by the width that tensor parallelism divides.
BY_OUTPUT = ("attn.q", "attn.k", "attn.v", "mlp.gate", "mlp.up")
BY_INPUT = ("attn.out", "mlp.down")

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


@dataclass(frozen=True, kw_only=True)
class VLMSettings:
    """A `SlabVLM`'s sizes.

    Attributes:
        image_size: Of a square frame, in pixels.
        patch: Of a square patch, each of which becomes one token.
        memory: Adds a `NeuralMemory` to the last slab, and a `PortMemory` that the frames are
            written to and the text reads from.
        memory_chunk: The `NeuralMemory`'s chunk size.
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
        for name in (name for name in vars(self) if name != "memory"):
            check_integer(name, getattr(self, name), 1)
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
        """Also returns the options that are `TrainingSettings`."""
        own, others = ([field.name for field in fields(kind)] for kind in (cls, TrainingSettings))
        for name in options.keys() - {*own, *others}:
            raise TypeError(f"SlabVLM has no option {name!r}{suggestion(name, own + others)}")
        sizes = {name: value for name, value in options.items() if name in own}
        return cls(vocabulary=vocabulary, **sizes), {
            name: options[name] for name in options.keys() - own
        }

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return self.channels, self.image_size, self.image_size

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch) ** 2

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        return 3 * self.width

    @property
    def port_dim(self) -> int:
        return self.width // 2

    @property
    def ports(self) -> dict[str, Port]:
        return {"language": Port(self.width), "vision": Port(self.width, temporal=False)}

    def remembers(self, slab: int) -> bool:
        return self.memory and slab == self.slabs - 1

    def check_frames(self, shape: tuple[int, ...]) -> None:
        if tuple(shape[1:]) != self.frame_shape:
            raise ValueError(
                f"images has frames of shape {list(shape[1:])}; this model takes "
                f"{list(self.frame_shape)}, channels first"
            )

    def check_tensor_degree(self, degree: int) -> None:
        if self.heads % degree:
            raise ValueError(f"tensor is {degree}; it must divide the model's {self.heads} heads")


def unknown_token(token: int, vocabulary: int) -> ValueError:
    return ValueError(f"tokens holds {token}, outside the model's vocabulary of {vocabulary}")
