"""The training step's settings, records and checks; the order of batches; the checkpoint folder."""

from twinspec.training._batches import TEACHER_KEYS, check_batch, collect_batches, micro_batches
from twinspec.training._checkpoints import (
    CheckpointFolder,
    OtherSideError,
    check_same_run,
    describe_run,
)
from twinspec.training._checks import (
    bad_normalizer,
    bad_token,
    check_model,
    check_token_loss,
    check_tokens,
    non_finite_loss,
    non_finite_step,
)
from twinspec.training._examples import BatchIndices, make_batch, stack_examples
from twinspec.training._fingerprint import RawArray, digest
from twinspec.training._interrupts import defer_interrupt
from twinspec.training._order import BatchOrder
from twinspec.training._records import (
    Decoded,
    LoadedKeys,
    ParameterCounts,
    StepOutput,
    StepReport,
    TokenCounts,
    TokenLossOutput,
)
from twinspec.training._settings import (
    AXES,
    DATA_AXES,
    PARTS,
    Decay,
    Degrees,
    TrainingSettings,
    check_axes,
    check_schedule,
    check_supported,
)
from twinspec.training._weights import compare_keys, without_extra_state

__all__ = [
    "AXES",
    "DATA_AXES",
    "PARTS",
    "TEACHER_KEYS",
    "BatchIndices",
    "BatchOrder",
    "CheckpointFolder",
    "Decay",
    "Decoded",
    "Degrees",
    "LoadedKeys",
    "OtherSideError",
    "ParameterCounts",
    "RawArray",
    "StepOutput",
    "StepReport",
    "TokenCounts",
    "TokenLossOutput",
    "TrainingSettings",
    "bad_normalizer",
    "bad_token",
    "check_axes",
    "check_batch",
    "check_model",
    "check_same_run",
    "check_schedule",
    "check_supported",
    "check_token_loss",
    "check_tokens",
    "collect_batches",
    "compare_keys",
    "defer_interrupt",
    "describe_run",
    "digest",
    "make_batch",
    "micro_batches",
    "non_finite_loss",
    "non_finite_step",
    "stack_examples",
    "without_extra_state",
]
