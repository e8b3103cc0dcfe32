"""What the harness knows about particular layers and models. All other code is generic."""

import re

import numpy as np

from parity._core.arrays import Array

# A torch layer whose class name has one of these takes its channels on axis 1, and Flax's on the last.
CHANNEL_LAYERS = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm", "Pool", "Upsample", "Shuffle")

# torch's names for the buffers that a norm estimates in training.
RUNNING_STATISTICS = ("running_mean", "running_var")

# Layers, by class name, that store a matrix as [in, out]: transformers' linear layer for GPT-2.
INPUTS_FIRST_LAYERS = ("Conv1D",)

# The module and class of the cache that a transformers model returns, which is not a pytree.
KV_CACHE = ("transformers.cache_utils", "Cache")

# The operands that a fused operator takes last but uses first: a norm's running statistics.
USED_FIRST = {"native_batch_norm": (3, 4)}

# Operations whose result is 0 if an operand is. A recurrent layer's initial state of zeros hides its
# weights in this way until the second time step.
PRODUCTS = ("dot_general", "mul", "mm")

# The products with a matrix or a kernel, and which of their inputs are the factors.
CONVOLUTIONS = ("convolution", "conv_general_dilated")
MATRIX_PRODUCTS = dict.fromkeys(("addmm", "addmv", "baddbmm"), slice(1, 3)) | dict.fromkeys(
    ("mm", "bmm", "mv", "_grouped_mm", "dot_general", "ragged_dot_general", *CONVOLUTIONS), slice(2)
)

# How the frameworks say that they have no kernel for a dtype on this device.
MISSING_OPERATOR = re.compile(
    r"not implemented for '|[Uu]nsupported (input )?dtype|dtypes not supported|support tensors? of type"
    r"|does not accept dtype"
)

# Settings that name a length at which a model's behaviour changes, and those that name its maximum.
LENGTH_SETTING = re.compile(
    r"^(?!.*(layer|pattern|feed_forward|num_|max_window))"
    r".*(window|chunk|block_(size|len)|max_distance|local_radius|original_max_position|floor_scale)"
)
LONGEST_SETTING = re.compile(
    r"max_(position_embeddings|target_positions|seq(uence)?_len(gth)?|len)|n_positions|n_ctx"
    r"|context_length"
)

# The name of an array that holds one expert in each slice of its first axis.
STACKED_EXPERTS = re.compile("expert|moe", re.I)

_ROLE = re.compile(
    r"(?:^|[._/])(?:w_?|b_?|to_)?(q|k|v)(?:uery|ey|alue)?(?:_?proj|_w|_b)?(?=$|[._/])", re.I
)
_FUSED = re.compile(r"qkv|in_proj|c_attn|query_key_value", re.I)
_GATING = re.compile(r"(?<![a-z])(gate_up|gate|up)(?![a-z])", re.I)


def padding_polarity(name: str) -> bool | None:
    """The value that a padding mask of this name has at real tokens, or None if the name does not say."""
    return True if "attention_mask" in name else False if "key_padding_mask" in name else None


def is_positions(name: str) -> bool:
    return bool(re.search(r"(?<![a-z])pos(ition)?s?(?![a-z])", name))


def attention_role(name: str) -> str:
    """Which projection a weight's name says that it is: "q", "k", "v", "qkv" or ""."""
    roles = {role.lower() for role in _ROLE.findall(name)}
    return "qkv" if _FUSED.search(name) else roles.pop() if len(roles) == 1 else ""


def gating_role(name: str) -> str:
    """Which input of a gated MLP a weight's name says that it is: "gate", "up", "gate_up" or ""."""
    return "".join(_GATING.findall(name)[-1:]).lower()


def error_of_sines(rows: Array) -> Array | None:
    """For a table of sines and cosines by position, each value's error in units of rounding.

    Such a table is recognised by its first row. Its error comes from its angles, and grows with them.
    """
    if len(rows) == 1 or np.abs(rows).max() > 1 or not np.isin(rows[0], (0, 1)).all():
        return None
    return np.repeat(np.maximum(np.arange(len(rows)) / 4, 1), rows.shape[1])


# Constants that kernels spell out to a few digits. Those of `exp2` and `log2` are in no reference.
BASE_TWO_CONSTANTS = (np.log2(np.e), np.log(2))
OTHER_CONSTANTS = (np.pi, np.e, *np.sqrt([2, 1 / 2, *np.array([1 / 2, 1, 2, 4, 8]) / np.pi]))

# What code says, or the line at which it stops, when it needs a GPU that is not there.
NEEDS_A_GPU = re.compile(
    r"assert .*\bis_cuda\b|not compiled with CUDA|no NVIDIA driver|Expected a cuda device"
    r"|active drivers"
)
