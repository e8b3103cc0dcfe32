"""Passes the gradients that the sweep computed in the forward pass to JAX's autodiff."""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from jax_impl.distill._chunk import Plan
from jax_impl.distill._coefficients import Coefficients
from jax_impl.distill._sweep import Product, sweep
from jax_impl.distill._targets import Targets
from twinspec.distill import SECOND_DERIVATIVE_ERROR


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def weighted_sum(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    plan: Plan,
    coefficients: Coefficients,
) -> tuple[Float[Array, ""], Float[Array, "N 3"]]:
    """Returns `sum(weight * scores)`, differentiable in `products` and `weight`, and their parts."""
    parts, _ = sweep(products, weight, targets, _no_grads(products), plan, coefficients)
    return (weight * parts.sum(-1)).sum(), parts


def _weighted_sum_forward(
    products: Any, weight: Any, targets: Any, plan: Plan, coefficients: Any
) -> Any:
    # With symbolic zeros each leaf says whether it is being differentiated: a frozen head is not.
    needs_grad = jax.tree.map(lambda leaf: leaf.perturbed, products)
    products, weight, targets, coefficients = custom_vjp_primal_tree_values(
        (products, weight, targets, coefficients)
    )
    parts, grads = _first_order_sweep(products, weight, targets, needs_grad, plan, coefficients)
    scores = parts.sum(-1)
    # An empty slice of each factor carries its dtype to the backward pass.
    dtypes = jax.tree.map(lambda factor: factor[:0], products)
    return ((weight * scores).sum(), parts), (scores, grads, dtypes)


def _weighted_sum_backward(plan: Plan, residuals: Any, cotangents: Any) -> Any:
    scores, grads, dtypes = residuals
    upstream, _ = cotangents
    if isinstance(upstream, SymbolicZero):
        return None, None, None, None
    d_products = jax.tree.map(lambda grad: upstream * grad, grads)
    return _cast_like(dtypes, d_products), upstream * scores, None, None


weighted_sum.defvjp(_weighted_sum_forward, _weighted_sum_backward, symbolic_zeros=True)


def weighted_scores(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    plan: Plan,
    coefficients: Coefficients,
) -> tuple[Float[Array, "N"], Float[Array, "N 3"]]:
    """Returns `weight * scores`, differentiable in `products` and `weight`, and their parts."""
    scores, parts = _scores(products, targets, plan, coefficients)
    return weight * scores, parts


def _sweep_scores(
    products: Any, targets: Targets, plan: Plan, coefficients: Coefficients
) -> tuple[Float[Array, "N"], Float[Array, "N 3"]]:
    """Each position's weight in the gradient is known only in the backward pass, which sweeps again."""
    unused = jnp.zeros_like(targets.label_weight)
    parts, _ = _first_order_sweep(
        products, unused, targets, _no_grads(products), plan, coefficients
    )
    return parts.sum(-1), parts


def _scores_forward(products: Any, targets: Any, plan: Plan, coefficients: Any) -> Any:
    # Residuals may hold only arrays, so an empty one flags each factor that needs a gradient.
    flags = jax.tree.map(lambda leaf: leaf.value[:0] if leaf.perturbed else None, products)
    operands = custom_vjp_primal_tree_values((products, targets, coefficients))
    products, targets, coefficients = operands
    return _sweep_scores(products, targets, plan, coefficients), (operands, flags)


def _scores_backward(plan: Plan, residuals: Any, cotangents: Any) -> Any:
    (products, targets, coefficients), flags = residuals
    upstream, _ = cotangents
    if isinstance(upstream, SymbolicZero):
        return None, None, None
    needs_grad = jax.tree.map(lambda _, flag: flag is not None, products, flags)
    _, grads = _first_order_sweep(products, upstream, targets, needs_grad, plan, coefficients)
    return _cast_like(products, grads), None, None


_scores = jax.custom_vjp(_sweep_scores, nondiff_argnums=(2,))
_scores.defvjp(_scores_forward, _scores_backward, symbolic_zeros=True)


def _no_grads(products: Any) -> Any:
    return jax.tree.map(lambda _: False, products)


def _cast_like(products: Any, grads: Any) -> Any:
    return jax.tree.map(
        lambda like, grad: None if grad is None else grad.astype(like.dtype), products, grads
    )


_first_order_sweep = jax.custom_jvp(sweep, nondiff_argnums=(3, 4))


@_first_order_sweep.defjvp
def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(SECOND_DERIVATIVE_ERROR)
