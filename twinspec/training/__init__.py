"""The training step's settings, records and checks; the order of batches; the checkpoint folder."""

from twinspec.training._batches import TEACHER_KEYS, check_batch, drained, micro_batches
from twinspec.training._checkpoints import (
    CheckpointFolder,
    OtherSideError,
    check_same_run,
    describe_run,
)
from twinspec.training._examples import Ticket, make_batch, stack_examples
from twinspec.training._fingerprint import RawArray, digest
from twinspec.training._interrupts import interrupt_deferred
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
    check_model,
    check_schedule,
    check_supported,
    unsound_loss,
    unsound_step,
)
from twinspec.training._shapes import bad_normalizer, bad_token, check_token_loss, check_tokens
from twinspec.training._weights import compare_keys, without_extra_state

__all__ = [
    "AXES",
    "DATA_AXES",
    "PARTS",
    "TEACHER_KEYS",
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
    "Ticket",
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
    "compare_keys",
    "describe_run",
    "digest",
    "drained",
    "interrupt_deferred",
    "make_batch",
    "micro_batches",
    "stack_examples",
    "unsound_loss",
    "unsound_step",
    "without_extra_state",
]
