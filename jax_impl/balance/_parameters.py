"""Checks the parameters, and finds the shared ones among them."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_impl._dtypes import require_floats


def checked_leaves(params: Any) -> list[Any]:
    require_floats("params", params)
    if not (leaves := jax.tree.leaves(params)):
        raise TypeError(
            "params holds no array; pass the parameters, such as nnx.state(model, nnx.Param)"
        )
    return leaves


def flat_shared_mask(params: Any, shared: Any) -> list[bool]:
    """For each leaf, whether it is shared. `shared` is a tree prefix of bools, or gives one."""
    if shared is None:
        return [True] * len(jax.tree.leaves(params))
    prefix = shared(params) if callable(shared) else shared
    try:
        shared_mask = jax.tree.leaves(jax.tree.broadcast(prefix, params))
    except ValueError as error:
        raise ValueError(f"shared must be a tree of bools that matches params: {error}") from None
    if not all(isinstance(is_shared, bool) for is_shared in shared_mask) or not any(shared_mask):
        raise ValueError("shared must hold only True and False, and True for some parameter")
    return shared_mask


def unflatten_like(tree: Any, leaves: list[Any]) -> Any:
    """The leaves in the structure and dtypes of `tree`."""
    pairs = zip(leaves, jax.tree.leaves(tree), strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(tree), [leaf.astype(jnp.result_type(own)) for leaf, own in pairs]
    )
