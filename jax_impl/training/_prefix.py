"""Turns a batch's images into the embeddings that come before its text."""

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
        patches = model.projector(model.vision_encoder(blank))
        empty = jnp.zeros((rows, 0, patches.shape[-1]), patches.dtype)
        return Prefix(empty, jnp.zeros((rows, 0), bool))
    image_mask = batch["image_mask"]
    frames = jnp.where(image_mask[..., None, None, None], batch["images"], 0).astype(param.dtype)
    patches = model.projector(model.vision_encoder(jax.lax.collapse(frames, 0, 2)))
    embeddings = patches.reshape(rows, -1, patches.shape[-1])
    return Prefix(embeddings, jnp.repeat(image_mask, patches.shape[1], axis=1))
