"""The small reference model."""

from torch_impl.models._vlm import SlabVLM
from twinspec.models import VLM_RULES, VLMSettings

__all__ = ["VLM_RULES", "SlabVLM", "VLMSettings"]
