"""The stores of `recall="phrase"`. Each reads through its own hooks on the model."""

from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._memory.passes import DecoderCall, SourceBatch
from torch_impl.hf._memory.phrase._adapter import AdapterStore
from torch_impl.hf._memory.phrase._neural import NeuralStore
from torch_impl.hf._memory.phrase._slots import SlotStore
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import Arrays, AuxiliaryLosses, Stores

# In the order of writing: the slots take their keys from the adapter's pass.
_STORES = {"neural": NeuralStore, "adapter": AdapterStore, "slots": SlotStore}


class PhraseStores(Stores):
    def __init__(self, layout: ModelLayout, settings: AttachSettings) -> None:
        super().__init__(layout, settings)
        self.update(
            {
                x: store_class(layout, settings)
                for x, store_class in _STORES.items()
                if x in settings.stores
            }
        )

    def write(self, source: SourceBatch, stored: dict[str, Arrays]) -> dict[str, Arrays]:
        source.project = "slots" in self
        return {name: store.write(source, stored.get(name)) for name, store in self.items()}  # type: ignore[operator]

    def connect(self, call: DecoderCall, stored: dict[str, Arrays]) -> AuxiliaryLosses:
        losses = [store.connect(call, stored.get(name)) for name, store in self.items()]  # type: ignore[operator]
        return lambda supervision: {
            name: x for loss in losses for name, x in loss(supervision).items()
        }
