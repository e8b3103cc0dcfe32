"""The inputs of a weighting and of a combiner."""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float


class Observation(NamedTuple):
    """What a weighting sees of the current step: lists in torch, and arrays in JAX.

    The last three fields are None at a step that does not compute each term's gradient `g`.

    Attributes:
        main: The main term's index, or None.
        active: The terms that take part in the step.
        absent: Those that would, but for which the batch has no labels. Their state must not change.
        base: The base weights, absent terms' included.
        losses: The normalised losses, which are NaN where there is none.
        norms: `norm(g)`.
        max_abs: `max|g|` over the weight matrices.
        means: The mean over the weight matrices of `mean|g|`.
    """

    seed: int
    step: Any
    main: Any
    active: Bool[Any, "terms"]
    absent: Bool[Any, "terms"]
    base: Float[Any, "terms"]
    losses: Float[Any, "terms"]
    norms: Any = None
    max_abs: Any = None
    means: Any = None


class WeightingInputs(NamedTuple):
    """The argument of a custom weighting's function.

    Each field but `step` has shape `[terms]`, in the terms' order. In torch they are CPU tensors, with
    the numbers in float64. In JAX they are arrays, which may be traced.

    Attributes:
        step: The optimizer step.
        active: Whether each term is active and present. Any other's loss and gradient norm are 1.
        losses: The normalised losses, `raw / scale`.
        first: Each term's first normalised loss that was finite and not 0, or else the current one.
        previous: The latest such loss before this step, or else the current one.
        factors: What the function last returned for each term while it was active, and 1 at first.
        grad_norms: The gradient norms of the normalised losses, or None unless the `CustomWeighting`
            has `needs_grad_norms=True`.

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm, WeightingInputs
        >>> def remaining(inputs: WeightingInputs):
        ...     return inputs.losses / inputs.first
        >>> balancer = Balancer([LossTerm("slow"), LossTerm("fast")], remaining)
        >>> x = torch.ones((), requires_grad=True)
        >>> for step in range(3):
        ...     report = balancer.backward({"slow": x, "fast": x / 2**step}, [x], step=step)
        >>> report.weights
        {'slow': 1.0, 'fast': 0.25}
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
        num_active: The number of rows of active terms. In JAX, rows of zeros may follow them.
        epsilon: The machine epsilon of the gradients' dtype, which sets the matrix's rounding error.
    """

    seed: int
    step: Any
    main: Any
    num_active: Any
    epsilon: float
