"""A neural memory that is written by gradient steps as it reads, and the losses that train it."""

from torch_impl.memory._adapter import EpisodicAdapter
from torch_impl.memory._joint import joint_loss, prompt_mask
from torch_impl.memory._layer import NeuralMemory
from torch_impl.memory._policy import policy_logits, policy_loss
from torch_impl.memory._ports import PortMemory
from torch_impl.memory._scan import memory_read, memory_scan
from torch_impl.memory._slots import SlotReader
from torch_impl.memory._state import init_state, load_state, save_state
from twinspec.memory import (
    LayerSettings,
    LowRank,
    MemoryState,
    PolicyOutput,
    Port,
    ReaderOutput,
    Slots,
    WriteReadOutput,
)

__all__ = [
    "EpisodicAdapter",
    "LayerSettings",
    "LowRank",
    "MemoryState",
    "NeuralMemory",
    "PolicyOutput",
    "Port",
    "PortMemory",
    "ReaderOutput",
    "SlotReader",
    "Slots",
    "WriteReadOutput",
    "init_state",
    "joint_loss",
    "load_state",
    "memory_read",
    "memory_scan",
    "policy_logits",
    "policy_loss",
    "prompt_mask",
    "save_state",
]
