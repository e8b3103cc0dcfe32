"""Hands the gradients that the sweep finished in the forward pass to JAX's autodiff."""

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


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def weighted_sum(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    coefficients: Coefficients,
    plan: Plan,
) -> tuple[Float[Array, ""], Float[Array, "N"]]:
    """`sum(weight * scores)`, differentiable in `products` and `weight`, and the scores."""
    scores, _ = sweep(products, weight, targets, coefficients, _nothing(products), plan)
    return (weight * scores).sum(), scores


def _sum_forward(products: Any, weight: Any, targets: Any, coefficients: Any, plan: Plan) -> Any:
    # With symbolic zeros each leaf says whether it is being differentiated: a frozen head is not.
    wanted = jax.tree.map(lambda leaf: leaf.perturbed, products)
    products, weight, *rest = custom_vjp_primal_tree_values(
        (products, weight, targets, coefficients)
    )
    scores, grads = _first_order_sweep(products, weight, *rest, wanted, plan)
    # An empty slice of each factor carries its dtype to the backward pass.
    dtypes = jax.tree.map(lambda factor: factor[:0], products)
    return ((weight * scores).sum(), scores), (scores, grads, dtypes)


def _sum_backward(plan: Plan, residuals: Any, cotangents: Any) -> Any:
    scores, grads, dtypes = residuals
    upstream, _ = cotangents
    if isinstance(upstream, SymbolicZero):
        return None, None, None, None
    scaled = jax.tree.map(lambda grad: upstream * grad, grads)
    return _cast_like(dtypes, scaled), upstream * scores, None, None


weighted_sum.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)


def weighted_scores(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    coefficients: Coefficients,
    plan: Plan,
) -> tuple[Float[Array, "N"], Float[Array, "N"]]:
    """`weight * scores`, differentiable in `products` and `weight`, and the scores."""
    scores = _scores(products, targets, coefficients, plan)
    return weight * scores, scores


def _sweep_scores(
    products: Any, targets: Targets, coefficients: Any, plan: Plan
) -> Float[Array, "N"]:
    """Each position's weight in the gradient is known only in the backward pass, which sweeps again."""
    unused = jnp.zeros_like(targets.label_weight)
    return _first_order_sweep(products, unused, targets, coefficients, _nothing(products), plan)[0]


def _scores_forward(products: Any, targets: Any, coefficients: Any, plan: Plan) -> Any:
    # Residuals hold arrays alone, so a factor's place in this tree says that it is wanted.
    marks = jax.tree.map(lambda leaf: leaf.value[:0] if leaf.perturbed else None, products)
    operands = custom_vjp_primal_tree_values((products, targets, coefficients))
    products, targets, coefficients = operands
    return _sweep_scores(products, targets, coefficients, plan), (operands, marks)


def _scores_backward(plan: Plan, residuals: Any, upstream: Any) -> Any:
    (products, targets, coefficients), marks = residuals
    if isinstance(upstream, SymbolicZero):
        return None, None, None
    wanted = jax.tree.map(lambda _, mark: mark is not None, products, marks)
    _, grads = _first_order_sweep(products, upstream, targets, coefficients, wanted, plan)
    return _cast_like(products, grads), None, None


_scores = jax.custom_vjp(_sweep_scores, nondiff_argnums=(3,))
_scores.defvjp(_scores_forward, _scores_backward, symbolic_zeros=True)


def _nothing(products: Any) -> Any:
    return jax.tree.map(lambda _: False, products)


def _cast_like(products: Any, grads: Any) -> Any:
    return jax.tree.map(
        lambda like, grad: None if grad is None else grad.astype(like.dtype), products, grads
    )


_first_order_sweep = jax.custom_jvp(sweep, nondiff_argnums=(4, 5))


@_first_order_sweep.defjvp
def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(SECOND_DERIVATIVE_ERROR)
