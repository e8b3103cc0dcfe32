"""The token loss, the vision-language training step, meshes, checkpoints and a seeded loader."""

from jax_impl.training._base import VisionLanguageModel
from jax_impl.training._batches import count_tokens
from jax_impl.training._building import build, load_weights
from jax_impl.training._learner import Learner
from jax_impl.training._loader import SeededLoader, fingerprint
from jax_impl.training._mesh import Parallelism, broadcast_batch, data_rank, shard_batch
from jax_impl.training._parallel import parallelize
from jax_impl.training._schedule import warmup_decay
from jax_impl.training._token_loss import next_token_targets, token_loss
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
    "count_tokens",
    "data_rank",
    "fingerprint",
    "load_weights",
    "next_token_targets",
    "parallelize",
    "shard_batch",
    "token_loss",
    "warmup_decay",
]
