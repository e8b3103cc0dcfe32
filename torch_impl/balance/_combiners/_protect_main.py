"""Projection against the main gradient alone."""

from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._combiners._common import default_context
from torch_impl.balance._geometry import Matrix
from twinspec.balance import CombinerContext


def protect_main(gram: Float[Tensor, "m m"], main: int = 0) -> Float[Tensor, "m"]:
    """Sums the gradients, after removing from each one any component that opposes the main gradient.

    For the weighted gradients `u_1, ..., u_m`:

        v_i    = u_i - min(dot(u_i, u_main), 0) / dot(u_main, u_main) * u_main
        result = sum_i v_i

    This is the project's own one-sided variant of `pcgrad`, and has no paper. The main gradient is never
    changed, and if it is zero, nothing is projected.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.
        main: The main gradient's row.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The second gradient loses its -5, where a plain sum would give `[-4, 1]`.

        >>> import torch
        >>> from torch_impl.balance import protect_main
        >>> grads = torch.tensor([[1.0, 0.0], [-5.0, 1.0]])
        >>> [round(x, 4) for x in (protect_main(grads @ grads.T) @ grads).tolist()]
        [1.0, 1.0]
    """
    return gram.new_tensor(
        coefficients(gram.tolist(), default_context(gram, range(len(gram))[main]))
    )


def coefficients(gram: Matrix, context: CombinerContext) -> list[float]:
    result, main = [1.0] * len(gram), context.main
    if main >= 0 and gram[main][main] > 0:
        result[main] -= sum(dot for dot in gram[main] if dot < 0) / gram[main][main]
    return result
