"""The three stores. Each writes a source into arrays, and reads them through hooks on the model."""

from torch_impl.hf._stores._adapter import AdapterStore
from torch_impl.hf._stores._neural import NeuralStore
from torch_impl.hf._stores._protocol import Arrays, Store, Supervision
from torch_impl.hf._stores._slots import SlotStore

# In the order of writing: the slots take their keys from the adapter's pass.
STORES: dict[str, type[Store]] = {
    "neural": NeuralStore,
    "adapter": AdapterStore,
    "slots": SlotStore,
}

__all__ = ["STORES", "Arrays", "Store", "Supervision"]
