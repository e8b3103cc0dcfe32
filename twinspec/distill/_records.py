"""The bucket loss's inputs and result. They are named tuples, and therefore pytrees."""

import functools
from typing import Any, Generic, NamedTuple, Self, TypeVar

from jaxtyping import Float, Int, Shaped

ArrayT = TypeVar("ArrayT")


class TeacherTopK(NamedTuple, Generic[ArrayT]):
    """A teacher's distribution at each position, reduced to K tokens and a tail.

    The fields may be tensors, JAX or NumPy arrays, or lists. Wherever there is a teacher, this must
    hold to within 0.05:

        sum(exp(logp)) + tail_mass = 1

    One that comes from a cache, or from `teacher_top_k` at a temperature other than 1, remembers its
    temperature. The loss then refuses any other.

    Attributes:
        ids: Token ids in any order, `[*batch, K]`. -1 marks an empty slot. If an id is repeated, only
            its first entry counts.
        logp: Their log-probabilities under the softmax over the whole vocabulary, `[*batch, K]`.
        tail_mass: The probability of all other tokens, `[*batch]`.
        present: False where there is no teacher, `[*batch]`. None means true everywhere. A position
            whose slots are all empty has no teacher either.

    Examples:
        >>> import numpy as np
        >>> from twinspec.distill import TeacherTopK
        >>> teacher = TeacherTopK(ids=[[7, 3]], logp=np.log([[0.5, 0.3]]), tail_mass=[0.2])
        >>> (np.exp(teacher.logp).sum(-1) + teacher.tail_mass).round(6).tolist()
        [1.0]
    """

    ids: Int[ArrayT, "*batch K"]
    logp: Float[ArrayT, "*batch K"]
    tail_mass: Float[ArrayT, "*batch"]
    present: Shaped[ArrayT, "*batch"] | None = None


def at_temperature(teacher: TeacherTopK[ArrayT], temperature: float) -> TeacherTopK[ArrayT]:
    """Returns the teacher with an attribute `temperature`, which the loss compares with its own.

    It can take further attributes, as a cache's `scored`.
    """
    return _type_at(float(temperature))(*teacher)


@functools.cache
def _type_at(temperature: float) -> type[TeacherTopK[Any]]:
    """A subclass, since a fifth field would be traced under `jit`, and could not be sliced like the rest."""

    def reduce(teacher: TeacherTopK[Any]) -> Any:
        return at_temperature, (TeacherTopK(*teacher), temperature), vars(teacher)

    members = {"__reduce__": reduce, "temperature": temperature}
    return type(TeacherTopK.__name__, (TeacherTopK,), members)


class MarkovBias(NamedTuple, Generic[ArrayT]):
    """A low-rank bigram term that `bucket_loss` adds to the logits.

        logits += embed[previous] @ proj.T

    Attributes:
        embed: A row for each possible previous token, `[V_prev, R]`.
        proj: A row for each token of the vocabulary, `[V, R]`.
        previous: The previous token at each position, `[*batch]`, as an index into `embed`.

    Examples:
        At rank 1, this bias raises the logit of token 2 after token 1, and changes nothing after 0.

        >>> import numpy as np
        >>> from twinspec.distill import MarkovBias
        >>> embed, proj = np.array([[0.0], [1.0]]), np.array([[0.0], [0.0], [3.0]])
        >>> markov = MarkovBias(embed, proj, previous=np.array([0, 1]))
        >>> (markov.embed[markov.previous] @ markov.proj.T).tolist()
        [[0.0, 0.0, 0.0], [0.0, 0.0, 3.0]]
    """

    embed: Float[ArrayT, "V_prev R"]
    proj: Float[ArrayT, "V R"]
    previous: Int[ArrayT, "*batch"]


class _LossAndScores(NamedTuple, Generic[ArrayT]):
    loss: Float[ArrayT, "..."]
    per_position: Float[ArrayT, "*batch"]
    weight_sum: Float[ArrayT, ""]


class BucketLossOutput(_LossAndScores[ArrayT]):
    """The result of `bucket_loss`. It unpacks as `loss, per_position, weight_sum`.

    A copy that is built from those three, as `torch.func` builds its results, has None for the rest.

    Attributes:
        loss: The weighted mean of the scores, or their weighted sum under `reduction="sum"`. Under
            `reduction="none"` it is each position's weighted score, `[*batch]`. Only this field is
            differentiable.
        per_position: Each position's unweighted score, `[*batch]`, and 0 where it is not scored.
        weight_sum: The total weight of this call's scored positions, whatever the `normalizer`.
        teacher_loss: The divergence's part of `loss`, with its factor `T^2`, in the shape of `loss`.
        label_loss: The cross-entropy's part, with its `ce_weight` or `fallback_weight`. The rest of
            `loss` is the z-loss.

    Examples:
        `weight_sum` turns the means of several batches into the mean over all their positions.

        >>> from twinspec.distill import BucketLossOutput
        >>> outputs = [BucketLossOutput(2.0, [1.0, 3.0], 2.0), BucketLossOutput(5.0, [5.0, 0.0], 1.0)]
        >>> sum(x.loss * x.weight_sum for x in outputs) / sum(x.weight_sum for x in outputs)
        3.0
    """

    teacher_loss: Any = None
    label_loss: Any = None

    def __new__(
        cls,
        loss: ArrayT,
        per_position: ArrayT,
        weight_sum: ArrayT,
        teacher_loss: Any = None,
        label_loss: Any = None,
    ) -> Self:
        self = tuple.__new__(cls, (loss, per_position, weight_sum))
        self.teacher_loss, self.label_loss = teacher_loss, label_loss
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | vars(self) | changes)


def every_result(output: BucketLossOutput[ArrayT]) -> tuple[ArrayT, ...]:
    """Returns the constructor's five arguments, which are its leaves as a JAX pytree."""
    return (*output, output.teacher_loss, output.label_loss)
