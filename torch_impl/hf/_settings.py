"""The settings of an attached memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from twinspec.checks import check_integer, check_number, unwrap_numbers
from twinspec.memory import ADAPTER_RANK, LOSS_WEIGHT, SLOTS

STORE_NAMES = ("neural", "slots", "adapter")


@dataclass(frozen=True, kw_only=True)
class AttachSettings:
    """The settings of `attach_memory`.

    Attributes:
        dim: The width of the neural store's keys. It holds about that many tokens.
        slots: How many the slot store has.
        rank: That of the adapter.
        seed: For the stores' first weights.
    """

    stores: Sequence[str] = STORE_NAMES
    loss_weight: float = LOSS_WEIGHT
    dim: int = 256
    slots: int = SLOTS
    rank: int = ADAPTER_RANK
    seed: int = 0

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        stores = (self.stores,) if isinstance(self.stores, str) else tuple(self.stores)
        if not stores or set(stores) - set(STORE_NAMES):
            raise ValueError(f"stores is {stores}; choose from {', '.join(STORE_NAMES)}")
        object.__setattr__(self, "stores", stores)
        check_number("loss_weight", self.loss_weight)
        check_integer("seed", self.seed)
        for name in "dim", "slots", "rank":
            check_integer(name, getattr(self, name), 1)
