"""Turns a batch's images into the embeddings that come before its text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jax_impl.training._batches import Batch


class Prefix(NamedTuple):
    """The patches of all frames of each row, and which of them belong to a real frame."""

    embeddings: Float[Array, "B N D"]
    mask: Bool[Array, "B N"]


def encode_images(model: Any, batch: Batch) -> Prefix:
    """Run a `VisionLanguageModel`'s encoder and projector on a batch from `complete_batch`."""
    param, rows = jax.tree.leaves(nnx.state(model, nnx.Param))[0], len(batch["tokens"])
    if "images" not in batch or not batch["image_mask"].size:
        # A blank frame, to learn the width and the dtype of the embeddings.
        blank = jnp.zeros((1, *model.frame_shape), param.dtype)
        patches = _encode(model, blank, jnp.zeros(1, bool))
        empty = jnp.zeros((rows, 0, patches.shape[-1]), patches.dtype)
        return Prefix(empty, jnp.zeros((rows, 0), bool))
    image_mask = batch["image_mask"]
    frames = jnp.where(image_mask[..., None, None, None], batch["images"], 0).astype(param.dtype)
    patches = _encode(model, jax.lax.collapse(frames, 0, 2), image_mask.reshape(-1))
    embeddings = patches.reshape(rows, -1, patches.shape[-1])
    return Prefix(embeddings, jnp.repeat(image_mask, patches.shape[1], axis=1))


def _encode(
    model: Any, frames: Float[Array, "F C H W"], visible: Bool[Array, " F"]
) -> Float[Array, "F P D"]:
    """Shapes are fixed, so hidden frames are encoded too. No statistic may see them."""
    nodes = [node for _, node in nnx.iter_graph((model.vision_encoder, model.projector))]
    statistics = [(node, node.get_raw_value()) for node in nodes if isinstance(node, nnx.BatchStat)]
    with ExitStack() as stack:
        for norm in (node for node in nodes if isinstance(node, nnx.BatchNorm)):
            stack.enter_context(_masked(norm, visible | ~visible.any()))
        patches: Array = model.projector(model.vision_encoder(frames))
    for statistic, before in statistics:
        if statistic.get_raw_value() is not before:
            statistic[...] = jnp.where(visible.any(), statistic[...], before)
    return patches


@contextmanager
def _masked(norm: Any, visible: Bool[Array, " F"]) -> Iterator[None]:
    """Give a batch norm the mask that its caller does not pass on."""
    kind = type(norm)

    def call(self: Any, x: Array, *args: Any, mask: Array | None = None, **options: Any) -> Any:
        if len(x) % len(visible):
            raise ValueError(
                f"a BatchNorm gets {len(x)} rows for {len(visible)} frames, so hidden frames cannot be "
                "left out of its statistics; keep the frames on the first axis"
            )
        rows = jnp.repeat(visible, len(x) // len(visible)).reshape(-1, *[1] * (x.ndim - 1))
        return kind.__call__(self, x, *args, mask=rows if mask is None else rows & mask, **options)

    object.__setattr__(norm, "__class__", type(kind.__name__, (kind,), {"__call__": call}))
    try:
        yield
    finally:
        object.__setattr__(norm, "__class__", kind)
