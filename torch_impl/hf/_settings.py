"""The settings of an attached memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
        recall: "phrase" continues a run of tokens that the source holds. "meaning" answers a question
            in other words too, and learns when to leave the memory unread.
        policy_temperature: With "meaning", that of the read policy's target.
        read_cost: With "meaning", the NLL that a read must save to be worth choosing.
    """

    stores: Sequence[str] = STORE_NAMES
    loss_weight: float = LOSS_WEIGHT
    dim: int = 256
    slots: int = SLOTS
    rank: int = ADAPTER_RANK
    seed: int = 0
    recall: Literal["phrase", "meaning"] = "phrase"
    policy_temperature: float = 1.0
    read_cost: float = 0.5

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        stores = (self.stores,) if isinstance(self.stores, str) else tuple(self.stores)
        if not stores or set(stores) - set(STORE_NAMES):
            raise ValueError(f"stores is {stores}; choose from {', '.join(STORE_NAMES)}")
        object.__setattr__(self, "stores", stores)
        check_number("loss_weight", self.loss_weight)
        if self.recall not in ("phrase", "meaning"):
            raise ValueError(f"recall is {self.recall!r}; choose phrase or meaning")
        if self.recall == "meaning" and not self.loss_weight:
            raise ValueError('loss_weight is 0, so with recall="meaning" no store would learn')
        check_number("policy_temperature", self.policy_temperature, zero=False)
        check_number("read_cost", self.read_cost)
        check_integer("seed", self.seed)
        for name in "dim", "slots", "rank":
            check_integer(name, getattr(self, name), 1)
