"""The settings of a three-part model, of its schedule, and of the mesh."""

import math
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, Literal, get_args

from twinspec.checks import check_integer, check_number, unwrap_numbers
from twinspec.optim import suggestion

PARTS = ("vision_encoder", "projector", "language_model")
AXES = ("pipeline", "replicate", "shard", "context", "tensor")  # the last varies fastest over ranks
DATA_AXES = ("replicate", "shard")

Decay = Literal["cosine", "linear", "constant"]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How a `VisionLanguageModel` is trained. The model keeps them as its `training_settings`.

    Attributes:
        frozen: The parts not to train: any of "vision_encoder", "projector" and "language_model".
            They stay in evaluation mode.
        lr_scales: A multiplier of the learning rate for each part, by the same names. Only the
            optimizer from `configure_optimizer` applies it.
        z_weight: The weight of the z-loss in `token_loss`.
        aux_weight: The weight of the language model's auxiliary losses in `token_loss`.

    Examples:
        >>> from torch_impl.training import TrainingSettings  # also in jax_impl.training
        >>> settings = TrainingSettings(frozen=["vision_encoder"], lr_scales={"projector": 2})
        >>> settings.optimizer_options(["vision_encoder", "projector"], {"lr_scales": {"projector": 3}})
        {'lr_scales': {'projector': 6}, 'freeze': {'^vision_encoder': None}}
    """

    frozen: Collection[str] = ()
    lr_scales: Mapping[str, float] = field(default_factory=dict, hash=False)
    z_weight: float = 0.0
    aux_weight: float = 0.0

    def __post_init__(self) -> None:
        frozen = (self.frozen,) if isinstance(self.frozen, str) else tuple(self.frozen)
        object.__setattr__(self, "frozen", frozen)
        for argument, names in ("frozen", frozen), ("lr_scales", self.lr_scales):
            if unknown := [name for name in names if name not in PARTS]:
                raise ValueError(
                    f"{argument} names {unknown[0]!r}, which is none of {PARTS}"
                    f"{suggestion(unknown[0], PARTS)}"
                )
        for name, scale in self.lr_scales.items():
            check_number(f"lr_scales[{name!r}]", scale)
        check_number("z_weight", self.z_weight)
        check_number("aux_weight", self.aux_weight)
        unwrap_numbers(self)

    def optimizer_options(
        self, present: Collection[str], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Merge these settings into slab AdamW's keyword arguments.

        Args:
            present: The names of the parts that have parameters.
            options: The optimizer's keyword arguments.

        Returns:
            A copy of `options`, whose "lr_scales" and "freeze" include those of the parts.
        """
        scales = dict(options.get("lr_scales") or {})
        for part in present:
            if part in self.lr_scales:
                scales[part] = scales.get(part, 1) * self.lr_scales[part]
        frozen = {f"^{part}": None for part in present if part in self.frozen}
        return {
            **options,
            "lr_scales": scales,
            "freeze": {**(options.get("freeze") or {}), **frozen},
        }


def check_schedule(steps: int, warmup: int, decay: Decay, floor: float) -> None:
    check_integer("steps", steps, 1)
    check_integer("warmup", warmup, 0, steps - 1)
    check_number("floor", floor, 1)
    if decay not in get_args(Decay):
        raise ValueError(f"decay is {decay!r}; choose from {get_args(Decay)}")


@dataclass(frozen=True, kw_only=True)
class Degrees:
    """The size of each axis of the mesh. Each side's `Parallelism` extends it.

    Attributes:
        replicate: The number of copies of the model, each with its own shard of the batch.
        shard: The number of shards of the batch whose devices also shard one copy of the model.
        context: The number of shards of a sequence.
        tensor: The number of shards of each matrix product.
        pipeline: The number of stages of the model.
    """

    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    pipeline: int = 1

    def __post_init__(self) -> None:
        for axis in AXES:
            check_integer(axis, getattr(self, axis), 1)

    def shape(self, devices: int) -> tuple[int, ...]:
        """Give the mesh's shape.

        Args:
            devices: The number of devices.

        Returns:
            The degrees in the order pipeline, replicate, shard, context, tensor.

        Raises:
            ValueError: If they do not multiply to `devices`.

        Examples:
            >>> from torch_impl.training import Parallelism  # also in jax_impl.training
            >>> Parallelism(replicate=2, tensor=4).shape(8)
            (1, 2, 1, 1, 4)
        """
        if (product := math.prod(astuple(self))) != devices:
            degrees = " * ".join(f"{axis} {getattr(self, axis)}" for axis in AXES)
            raise ValueError(
                f"the degrees multiply to {product} ({degrees}), but the world size is {devices}"
            )
        return tuple(getattr(self, axis) for axis in AXES)


def check_axes(names: Collection[str] | None) -> None:
    if tuple(names or ()) != AXES:
        raise ValueError(
            f"mesh has the axes {names}; pass what Parallelism(...).build_mesh() gives"
        )


def check_supported(model: object, degrees: Mapping[str, int], supported: Collection[str]) -> None:
    for axis in AXES:
        if degrees[axis] > 1 and axis not in supported:
            raise ValueError(
                f"{type(model).__name__} has no {axis} parallelism, but {axis} is {degrees[axis]}; "
                f"it runs on {', '.join(supported)}"
            )
