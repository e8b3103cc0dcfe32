"""What the stages of a step hand to a weighting and to a combiner."""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float


class Observation(NamedTuple):
    """Lists in torch, and arrays in JAX. The last three are there only at steps that read gradients.

    Attributes:
        base: `b`, which is 0 for an inactive term.
        losses: `L`, which is NaN for an absent term.
        norms: `norm(g)`.
        peaks: `max|g|` over the weight matrices.
        means: The mean over the weight matrices of `mean|g|`.
    """

    seed: int
    step: Any
    main: Any
    active: Bool[Any, "terms"]
    base: Float[Any, "terms"]
    losses: Float[Any, "terms"]
    norms: Any = None
    peaks: Any = None
    means: Any = None


class WeightingInputs(NamedTuple):
    """What your own weighting gets: float64 tensors on the CPU in torch, and arrays in JAX.

    Attributes:
        active: Which terms count at this step. The others' losses and norms are 1.
        losses: Each raw loss over its scale.
        first: The first of those that was not 0, or this step's if there has been none.
        previous: The latest such before this step, or this step's.
        factors: What the function last returned for each term, and 1 at first.
        grad_norms: Of the normalised losses, if `CustomWeighting` asks for them, and else None.
    """

    step: Any
    active: Bool[Any, "terms"]
    losses: Float[Any, "terms"]
    first: Float[Any, "terms"]
    previous: Float[Any, "terms"]
    factors: Float[Any, "terms"]
    grad_norms: Float[Any, "terms"]


class CombinerContext(NamedTuple):
    """What a combiner may need beside the Gram matrix.

    Attributes:
        main: The main term's row, or -1 if it has none.
        members: How many rows are of active terms. In JAX, rows of 0 may follow them.
        epsilon: That of the gradients' dtype, which tells how much of the matrix is rounding error.
    """

    seed: int
    step: Any
    main: Any
    members: Any
    epsilon: float
