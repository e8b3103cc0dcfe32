"""The settings of an attached memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from twinspec.checks import check_integer, check_number, unwrap_numbers
from twinspec.memory import ADAPTER_RANK, LOSS_WEIGHT, SLOTS

STORE_NAMES = ("neural", "slots", "adapter")


@dataclass(frozen=True, kw_only=True)
class AttachSettings:
    """The arguments of `attach_memory`, which a `MemoryModel` keeps as `settings` and saves.

    Attributes:
        stores: The stores to attach: any of "neural", "slots" and "adapter". It becomes a tuple.
        loss_weight: The weight of the stores' auxiliary losses.
        dim: The size of the neural store's keys; with `recall="meaning"`, of every store's keys.
        slots: The number of slots in the slot store.
        rank: The rank of the adapter.
        seed: Seeds the stores' initial weights.
        recall: "meaning" answers reworded questions, and has a read policy. "phrase" only continues a
            run of tokens that occurs in the source, and trains the write/read loss.
        policy_temperature: The temperature of the read policy's target distribution.
        read_cost: The NLL, in nats, that a read must save for the policy to prefer it to no read.
        read_margin: How far a read's logit must exceed that of no read for the policy to take it. It
            trades recall for fewer false reads on unrelated text, and does not change the policy's loss.
        unanswered_weight: The weight in the stores' losses, from 0 to 1, of the tokens that no read
            helps with. At 0, a question about an absent name gets someone else's answer.

    Raises:
        ValueError: If a value is out of range, or `loss_weight` is 0 with `recall="meaning"`.

    Examples:
        >>> from torch_impl.hf import AttachSettings
        >>> settings = AttachSettings(stores=["slots"])
        >>> settings.stores, settings.slots, settings.loss_weight
        (('slots',), 64, 0.05)
    """

    stores: Sequence[str] = STORE_NAMES
    loss_weight: float = LOSS_WEIGHT
    dim: int = 256
    slots: int = SLOTS
    rank: int = ADAPTER_RANK
    seed: int = 0
    recall: Literal["phrase", "meaning"] = "meaning"
    policy_temperature: float = 1.0
    read_cost: float = 2.0
    read_margin: float = 0.0
    unanswered_weight: float = 0.3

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
            raise ValueError(
                'loss_weight is 0, so with recall="meaning" no store would learn; raise it, or pass '
                'recall="phrase"'
            )
        check_number("policy_temperature", self.policy_temperature, zero=False)
        check_number("read_cost", self.read_cost)
        check_number("read_margin", self.read_margin)
        check_number("unanswered_weight", self.unanswered_weight)
        if self.unanswered_weight > 1:
            raise ValueError(f"unanswered_weight is {self.unanswered_weight}; it may be at most 1")
        check_integer("seed", self.seed)
        for name in "dim", "slots", "rank":
            check_integer(name, getattr(self, name), 1)
