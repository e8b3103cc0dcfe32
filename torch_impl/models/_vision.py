"""From frames to the language model's embeddings."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from twinspec.models import NORM_EPSILON, POSITION_STD, VLMSettings


class PatchEncoder(nn.Module):
    """`rms_norm(silu(patches W + b + position))`, with the patches in reading order."""

    def __init__(self, settings: VLMSettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.vision_width
        self.patches = nn.Linear(settings.channels * settings.patch**2, width)
        self.position = nn.Parameter(torch.empty(settings.patches, width))
        self.norm = nn.RMSNorm(width, NORM_EPSILON)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.position, 0, POSITION_STD)

    def forward(self, frames: Float[Tensor, "N C H W"]) -> Float[Tensor, "N P E"]:
        self.settings.check_frames(frames.shape)
        pixels = F.unfold(frames, self.settings.patch, stride=self.settings.patch).mT
        features: Tensor = self.norm(F.silu(self.patches(pixels) + self.position))
        return features


class Projector(nn.Module):
    """A two-layer MLP from the encoder's features to the language model's width."""

    def __init__(self, settings: VLMSettings) -> None:
        super().__init__()
        self.up = nn.Linear(settings.vision_width, settings.mlp_width)
        self.down = nn.Linear(settings.mlp_width, settings.width)

    def forward(self, features: Float[Tensor, "N P E"]) -> Float[Tensor, "N P D"]:
        embeddings: Tensor = self.down(F.silu(self.up(features)))
        return embeddings
