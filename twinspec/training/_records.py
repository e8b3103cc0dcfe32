"""What the training step's functions return. Named tuples, so that they are pytrees."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jaxtyping import Float

from twinspec.balance import BalanceReport
from twinspec.optim import StepStats

ArrayT = TypeVar("ArrayT")
NumberT = TypeVar("NumberT")


class TokenLossOutput(NamedTuple, Generic[ArrayT]):
    """The result of `token_loss`. The loss and its three unweighted parts carry gradients.

    Attributes:
        per_position: Each position's cross-entropy plus weighted z-loss; 0 where nothing is predicted.
        weight_sum: How many tokens this call predicted, whatever the `normalizer`.
    """

    loss: Float[ArrayT, ""]
    per_position: Float[ArrayT, "B T"]
    weight_sum: Float[ArrayT, ""]
    cross_entropy: Float[ArrayT, ""]
    z_loss: Float[ArrayT, ""]
    aux_loss: Float[ArrayT, ""]


class TokenCounts(NamedTuple, Generic[NumberT]):
    """The result of `count_tokens`, over all micro-batches and ranks.

    The last four figures are for each sequence. A row that is all padding is no sequence.

    Attributes:
        normalizer: `supervised` over the number of ranks that average their gradients.
        supervised: The tokens to predict.
    """

    normalizer: NumberT
    supervised: NumberT
    mean_supervised: NumberT
    mean_unpadded: NumberT
    least_unpadded: NumberT
    most_unpadded: NumberT


class Decoded(NamedTuple, Generic[ArrayT]):
    """What a language model may return in place of bare logits, at the text's positions.

    Attributes:
        hidden: The states under the output head.
        aux_losses: Scalars for `token_loss`, such as a router's.
        memory_loss: Each example's write/read loss.
    """

    logits: Float[ArrayT, "B T V"]
    hidden: Float[ArrayT, "B T D"] | None = None
    aux_losses: Sequence[Float[ArrayT, ""]] = ()
    memory_loss: Float[ArrayT, "B"] | None = None


class StepOutput(NamedTuple, Generic[ArrayT]):
    """One batch's figures. Under a `normalizer`, each adds over micro-batches and averages over ranks.

    Attributes:
        metrics: Without gradients: `loss`, each of `losses`, and the token loss's parts.
        loss: The sum of `losses`.
        losses: By name, as a balancer takes them.
    """

    metrics: Mapping[str, Float[ArrayT, ""]]
    loss: Float[ArrayT, ""]
    losses: Mapping[str, Float[ArrayT, ""]]


class StepReport(NamedTuple):
    """What `Learner.step` did, the same on every rank.

    Attributes:
        metrics: `StepOutput`'s, for the whole batch.
        balance: If there is a balancer.
        stats: If they were asked for.
    """

    metrics: dict[str, float]
    counts: TokenCounts[float]
    balance: BalanceReport | None
    stats: StepStats | None


class ParameterCounts(NamedTuple):
    """Elements, over all ranks. A tied parameter counts once."""

    total: int
    frozen: int
    trainable: int


class LoadedKeys(NamedTuple):
    """The model's names that the weights lack, and the weights' names that the model lacks."""

    missing: list[str]
    unexpected: list[str]
