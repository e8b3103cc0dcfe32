"""The token loss, the vision-language training step, meshes, checkpoints and a seeded loader."""

from torch_impl.training._base import VisionLanguageModel
from torch_impl.training._batches import count_tokens
from torch_impl.training._building import build, load_weights
from torch_impl.training._clipping import clip_grad_norm_
from torch_impl.training._learner import Learner
from torch_impl.training._loader import SeededLoader, fingerprint
from torch_impl.training._materialize import materialize
from torch_impl.training._mesh import Parallelism, broadcast_batch, data_rank
from torch_impl.training._parallel import parallelize
from torch_impl.training._schedule import warmup_decay
from torch_impl.training._token_loss import next_token_targets, token_loss
from twinspec.training import (
    Decoded,
    LoadedKeys,
    ParameterCounts,
    StepOutput,
    StepReport,
    TokenCounts,
    TokenLossOutput,
    TrainingSettings,
)

__all__ = [
    "Decoded",
    "Learner",
    "LoadedKeys",
    "Parallelism",
    "ParameterCounts",
    "SeededLoader",
    "StepOutput",
    "StepReport",
    "TokenCounts",
    "TokenLossOutput",
    "TrainingSettings",
    "VisionLanguageModel",
    "broadcast_batch",
    "build",
    "clip_grad_norm_",
    "count_tokens",
    "data_rank",
    "fingerprint",
    "load_weights",
    "materialize",
    "next_token_targets",
    "parallelize",
    "token_loss",
    "warmup_decay",
]
