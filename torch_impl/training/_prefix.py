"""Turns a batch's images into the embeddings that come before its text."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.training._batches import Batch


class Prefix(NamedTuple):
    """The patches of all frames of each row, and which of them belong to a real frame."""

    embeddings: Float[Tensor, "B N D"]
    mask: Bool[Tensor, "B N"]


def encode_images(model: Any, batch: Batch) -> Prefix:
    """Run a `VisionLanguageModel`'s encoder and projector on a batch from `complete_batch`."""
    param, attended = next(model.parameters()), batch["attention_mask"]
    if "images" not in batch or not batch["image_mask"].any():
        # A blank frame, so that this rank joins the same collectives as one that has images.
        blank = torch.zeros(1, *model.frame_shape, dtype=param.dtype, device=param.device)
        with evaluating(model):  # running statistics must not see it
            empty = model.projector(model.vision_encoder(blank))[:, :0]
        return Prefix(empty.expand(len(attended), -1, -1), attended[:, :0])
    image_mask = batch["image_mask"]
    frames = batch["images"][image_mask].to(param.dtype)
    patches = model.projector(model.vision_encoder(frames))
    padded = patches.new_zeros(*image_mask.shape, *patches.shape[1:])
    embeddings = padded.index_put((image_mask,), patches).flatten(1, 2)
    return Prefix(embeddings, image_mask.repeat_interleave(patches.shape[1], 1))
