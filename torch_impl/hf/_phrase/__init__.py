"""A memory that continues phrases. Each store reads through hooks of its own on the model."""

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._phrase._adapter import AdapterStore
from torch_impl.hf._phrase._neural import NeuralStore
from torch_impl.hf._phrase._slots import SlotStore
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import Arrays, AuxiliaryLosses, Stores

# In the order of writing: the slots take their keys from the adapter's pass.
_STORES = {"neural": NeuralStore, "adapter": AdapterStore, "slots": SlotStore}


class PhraseStores(Stores):
    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__(anatomy, settings)
        self.update(
            {x: make(anatomy, settings) for x, make in _STORES.items() if x in settings.stores}
        )

    def write(self, source: Source, held: dict[str, Arrays]) -> dict[str, Arrays]:
        source.project = "slots" in self
        return {name: store.write(source, held.get(name)) for name, store in self.items()}  # type: ignore[operator]

    def connect(self, call: Call, held: dict[str, Arrays]) -> AuxiliaryLosses:
        each = [store.connect(call, held.get(name)) for name, store in self.items()]  # type: ignore[operator]
        return lambda given: {name: x for losses in each for name, x in losses(given).items()}
