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
        loss: The weighted sum to differentiate.
        per_position: `[B, T]`, each position's cross-entropy plus its weighted z-loss, without a
            gradient. It is 0 where nothing is predicted.
        weight_sum: The number of tokens that this call predicted, whatever the `normalizer`.
        cross_entropy: The summed cross-entropy over the normalizer.
        z_loss: The summed square of the log-sum-exp over the normalizer.
        aux_loss: The sum of `aux_losses`.

    Examples:
        >>> import torch
        >>> from torch_impl.training import token_loss  # also in jax_impl.training
        >>> out = token_loss(torch.zeros(1, 3, 2), torch.tensor([[0, 1, 1]]))
        >>> out.per_position, out.weight_sum
        (tensor([[0.6931, 0.6931, 0.0000]]), tensor(2.))
    """

    loss: Float[ArrayT, ""]
    per_position: Float[ArrayT, "B T"]
    weight_sum: Float[ArrayT, ""]
    cross_entropy: Float[ArrayT, ""]
    z_loss: Float[ArrayT, ""]
    aux_loss: Float[ArrayT, ""]


class TokenCounts(NamedTuple, Generic[NumberT]):
    """The result of `count_tokens`, over all micro-batches and ranks.

    A row that is all padding does not count as a sequence.

    Attributes:
        normalizer: `supervised` over the number of ranks that average their gradients.
        supervised: The number of tokens to predict.
        mean_supervised: The mean number of tokens to predict in a sequence.
        mean_unpadded: The mean length of a sequence, without its padding.
        least_unpadded: The shortest such length.
        most_unpadded: The longest such length.

    Examples:
        >>> import numpy as np
        >>> from torch_impl.training import count_tokens  # also in jax_impl.training
        >>> tokens = np.array([[5, 6, 7, 8], [5, 6, 0, 0]])
        >>> [float(x) for x in count_tokens({"tokens": tokens, "attention_mask": tokens != 0})]
        [4.0, 4.0, 2.0, 3.0, 2.0, 4.0]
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
        logits: `[B, T, V]`, not shifted.
        hidden: `[B, T, D]`, the input of the output head.
        aux_losses: Scalars for `token_loss`, such as a router's load-balancing loss.
        memory_loss: `[B]`, each example's write/read loss.

    Examples:
        >>> import torch
        >>> from torch_impl.models import SlabVLM  # also in jax_impl.models
        >>> decoded = SlabVLM(vocabulary=10, width=16).decode({"tokens": torch.tensor([[1, 2, 3]])})
        >>> tuple(decoded.logits.shape), tuple(decoded.hidden.shape), decoded.memory_loss
        ((1, 3, 10), (1, 3, 16), None)
    """

    logits: Float[ArrayT, "B T V"]
    hidden: Float[ArrayT, "B T D"] | None = None
    aux_losses: Sequence[Float[ArrayT, ""]] = ()
    memory_loss: Float[ArrayT, "B"] | None = None


class StepOutput(NamedTuple, Generic[ArrayT]):
    """The losses and metrics of one batch.

    With the `normalizer` from `count_tokens`, each adds over micro-batches and averages over ranks.

    Attributes:
        metrics: Scalars without gradients: "loss", each of `losses`, and the token loss's parts.
        loss: The sum of `losses`.
        losses: The scalar losses by name, as a balancer takes them.

    Examples:
        >>> import torch
        >>> from torch_impl.models import SlabVLM  # also in jax_impl.models
        >>> out = SlabVLM(vocabulary=10).training_step({"tokens": torch.tensor([[1, 2, 3]])})
        >>> sorted(out.metrics)
        ['aux_loss', 'cross_entropy', 'loss', 'tokens', 'z_loss']
    """

    metrics: Mapping[str, Float[ArrayT, ""]]
    loss: Float[ArrayT, ""]
    losses: Mapping[str, Float[ArrayT, ""]]


class StepReport(NamedTuple):
    """The result of `Learner.step`, which is the same on every rank.

    Attributes:
        metrics: Those of `StepOutput`, over all micro-batches and ranks, before the update.
        counts: The step's token counts.
        balance: The balancer's report, or None without a balancer.
        stats: The slab statistics, or None unless they were asked for.

    Examples:
        >>> import torch
        >>> from torch_impl.models import SlabVLM
        >>> from torch_impl.training import Learner  # also in jax_impl.training
        >>> model, batch = SlabVLM(vocabulary=10), {"tokens": torch.tensor([[1, 2, 3]])}
        >>> report = Learner(model, model.configure_optimizer()).step([batch, batch], stats=True)
        >>> report.counts.supervised, report.balance, "slab0" in report.stats.slabs
        (4, None, True)
    """

    metrics: dict[str, float]
    counts: TokenCounts[float]
    balance: BalanceReport | None
    stats: StepStats | None


class ParameterCounts(NamedTuple):
    """The number of elements in a model's parameters. A tied parameter counts once.

    Attributes:
        total: All of them, over all shards.
        frozen: Those that are not trained.
        trainable: The rest.

    Examples:
        >>> from torch import nn
        >>> from torch_impl.training import VisionLanguageModel  # also in jax_impl.training
        >>> parts = nn.Linear(2, 2), nn.Identity(), nn.Embedding(5, 2)
        >>> model = VisionLanguageModel(*parts, frame_shape=(1, 2, 2), frozen=["vision_encoder"])
        >>> model.parameter_counts()
        ParameterCounts(total=16, frozen=6, trainable=10)
    """

    total: int
    frozen: int
    trainable: int


class LoadedKeys(NamedTuple):
    """The names that `load_weights` could not match, in sorted order.

    Attributes:
        missing: The model's names that the weights lack.
        unexpected: The weights' names that the model lacks.

    Examples:
        >>> from torch import nn
        >>> from torch_impl.training import load_weights  # also in jax_impl.training
        >>> load_weights(nn.Linear(2, 2), {}).missing
        ['bias', 'weight']
    """

    missing: list[str]
    unexpected: list[str]
