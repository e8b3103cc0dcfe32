"""Hands the gradients that the sweep finished in the forward pass to JAX's autodiff."""

from functools import partial
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from jax_impl.distill._sweep import Product, sweep
from jax_impl.distill._targets import Targets
from twinspec.distill import SECOND_DERIVATIVE_ERROR, LossSettings


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def weighted_sum(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    settings: LossSettings,
) -> tuple[Float[Array, ""], Float[Array, "N"]]:
    """`sum(weight * scores)`, differentiable in `products` and `weight`, and the scores."""
    scores, _ = sweep(products, weight, targets, jax.tree.map(lambda _: False, products), settings)
    return (weight * scores).sum(), scores


def _forward(products: Any, weight: Any, targets: Any, settings: LossSettings) -> Any:
    # With symbolic zeros each leaf says whether it is being differentiated: a frozen head is not.
    wanted = jax.tree.map(lambda leaf: leaf.perturbed, products)
    products, weight, targets = custom_vjp_primal_tree_values((products, weight, targets))
    scores, grads = _first_order_sweep(products, weight, targets, wanted, settings)
    # An empty slice of each factor carries its dtype to the backward pass.
    dtypes = jax.tree.map(lambda factor: factor[:0], products)
    return ((weight * scores).sum(), scores), (scores, grads, dtypes)


def _backward(settings: LossSettings, residuals: Any, cotangents: Any) -> Any:
    scores, grads, dtypes = residuals
    upstream, _ = cotangents
    if isinstance(upstream, SymbolicZero):
        return None, None, None
    d_products = jax.tree.map(
        lambda like, grad: None if grad is None else (upstream * grad).astype(like.dtype),
        dtypes,
        grads,
    )
    return d_products, upstream * scores, None


weighted_sum.defvjp(_forward, _backward, symbolic_zeros=True)

_first_order_sweep = jax.custom_jvp(sweep, nondiff_argnums=(3, 4))


@_first_order_sweep.defjvp
def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(SECOND_DERIVATIVE_ERROR)
