"""The bucket loss's inputs and result. Named tuples, so that they are pytrees."""

from typing import Generic, NamedTuple, TypeVar

from jaxtyping import Float, Int, Shaped

ArrayT = TypeVar("ArrayT")


class TeacherTopK(NamedTuple, Generic[ArrayT]):
    """A teacher's distribution at each position, cut down to K tokens and a tail.

    Attributes:
        ids: Token ids in any order. -1 is an empty slot; of a repeated id, the first entry counts.
        logp: Their log-probabilities over the whole vocabulary.
        tail_mass: The probability of all other tokens.
        present: False where the teacher has nothing to say. None means present everywhere.
    """

    ids: Int[ArrayT, "*batch K"]
    logp: Float[ArrayT, "*batch K"]
    tail_mass: Float[ArrayT, "*batch"]
    present: Shaped[ArrayT, "*batch"] | None = None


class MarkovBias(NamedTuple, Generic[ArrayT]):
    """A low-rank bigram term, `embed[previous] @ proj.T`, added to the logits."""

    embed: Float[ArrayT, "V_prev R"]
    proj: Float[ArrayT, "V R"]
    previous: Int[ArrayT, "*batch"]


class BucketLossOutput(NamedTuple, Generic[ArrayT]):
    """The result of `bucket_loss`.

    Attributes:
        loss: The weighted mean over scored positions; or, by `reduction`, the sum or each
            position's term of it. Only this field carries a gradient.
        per_position: Each position's unweighted score, 0 where it is not scored.
        weight_sum: The weight of the scored positions in this call, whatever the `normalizer`.
    """

    loss: Float[ArrayT, "..."]
    per_position: Float[ArrayT, "*batch"]
    weight_sum: Float[ArrayT, ""]
