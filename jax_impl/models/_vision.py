"""From frames to the language model's embeddings."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from jax_impl.models._layers import Layers
from twinspec.models import VLMSettings


class PatchEncoder(nnx.Module):
    """`rms_norm(silu(patches W + b + position))`, with the patches in reading order."""

    def __init__(self, settings: VLMSettings, layers: Layers) -> None:
        self.settings, width = settings, settings.vision_width
        self.patches = layers.linear(settings.channels * settings.patch**2, width, bias=True)
        self.position = layers.positions(settings.patches, width)
        self.norm = layers.norm(width)

    def __call__(self, frames: Float[Array, "N C H W"]) -> Float[Array, "N P E"]:
        self.settings.check_frames(frames.shape)
        patch = self.settings.patch
        side = self.settings.image_size // self.settings.patch
        tiles = frames.reshape(len(frames), -1, side, patch, side, patch)
        pixels = tiles.transpose(0, 2, 4, 1, 3, 5).reshape(len(frames), side * side, -1)
        features: Array = self.norm(jax.nn.silu(self.patches(pixels) + self.position[...][None]))
        return features


class Projector(nnx.Module):
    """A two-layer MLP from the encoder's features to the language model's width."""

    def __init__(self, settings: VLMSettings, layers: Layers) -> None:
        self.up = layers.linear(settings.vision_width, settings.mlp_width, bias=True)
        self.down = layers.linear(settings.mlp_width, settings.width, bias=True)

    def __call__(self, features: Float[Array, "N P E"]) -> Float[Array, "N P D"]:
        return self.down(jax.nn.silu(self.up(features)))
