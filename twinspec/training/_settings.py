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
    """How a `VisionLanguageModel` is trained.

    Attributes:
        frozen: Any of "vision_encoder", "projector" and "language_model".
        lr_scales: By the same names, a multiplier of the learning rate.
        z_weight: As in `token_loss`.
        aux_weight: As in `token_loss`.
    """

    frozen: Collection[str] = ()
    lr_scales: Mapping[str, float] = field(default_factory=dict, hash=False)
    z_weight: float = 0.0
    aux_weight: float = 0.0

    def __post_init__(self) -> None:
        frozen = (self.frozen,) if isinstance(self.frozen, str) else tuple(self.frozen)
        object.__setattr__(self, "frozen", frozen)
        for argument, names in ("frozen", frozen), ("lr_scales", self.lr_scales):
            for name in (name for name in names if name not in PARTS):
                raise ValueError(
                    f"{argument} names {name!r}, which is none of {PARTS}{suggestion(name, PARTS)}"
                )
        for name, scale in self.lr_scales.items():
            check_number(f"lr_scales[{name!r}]", scale)
        check_number("z_weight", self.z_weight)
        check_number("aux_weight", self.aux_weight)
        unwrap_numbers(self)

    def optimizer_options(
        self, present: Collection[str], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Slab AdamW's `options`, joined by the settings of the parts that have parameters."""
        scales = dict(options.get("lr_scales") or {})
        for part in (part for part in present if part in self.lr_scales):
            scales[part] = scales.get(part, 1) * self.lr_scales[part]
        held = {f"^{part}": None for part in present if part in self.frozen}
        return {**options, "lr_scales": scales, "freeze": {**(options.get("freeze") or {}), **held}}


def check_schedule(steps: int, warmup: int, decay: Decay, floor: float) -> None:
    check_integer("steps", steps, 1)
    check_integer("warmup", warmup, 0, steps - 1)
    check_number("floor", floor, 1)
    if decay not in get_args(Decay):
        raise ValueError(f"decay is {decay!r}; choose from {get_args(Decay)}")


@dataclass(frozen=True, kw_only=True)
class Degrees:
    """Into how many parts each axis of the mesh divides the devices.

    Attributes:
        replicate: Copies of the model, each with its own share of the batch.
        shard: Shares of the batch whose devices also share one copy of the model.
        context: Parts of a sequence.
        tensor: Parts of each matrix product.
        pipeline: Stages of the model.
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
        """The degrees in the mesh's order, if they multiply to `devices`."""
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
    for axis in (axis for axis in AXES if degrees[axis] > 1 and axis not in supported):
        raise ValueError(
            f"{type(model).__name__} has no {axis} parallelism, but {axis} is {degrees[axis]}; "
            f"it runs on {', '.join(supported)}"
        )


def unsound_step(step: int, what: str) -> ValueError:
    return ValueError(f"at step {step}, {what} is not finite; the weights are left as they were")


def unsound_loss(step: int, metrics: Mapping[str, float]) -> ValueError:
    names = [name for name, value in metrics.items() if name != "loss" and not math.isfinite(value)]
    return unsound_step(step, f"the loss ({', '.join(sorted(names))})")


def check_model(model: object, methods: tuple[str, ...]) -> None:
    if lacking := [name for name in methods if not hasattr(model, name)]:
        raise TypeError(
            f"model is a {type(model).__name__}, which lacks {', '.join(lacking)}. Learner trains a "
            "VisionLanguageModel: make one of your own encoder, projection and language model, or "
            "subclass it. For any other model, call the balancer and the optimizer in your own loop"
        )
