"""A loss function's values and gradients, over all micro-batches and devices."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.balance._branches import is_traced, when
from twinspec.balance import LossTerm, check_losses


class Objective:
    """Gradients come as lists of leaves, in float32 or wider.

    Args:
        active: For each term, a bool or a traced one.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        args: tuple[Any, ...],
        terms: Sequence[LossTerm],
        active: Sequence[Any],
        *,
        has_aux: bool,
        micro_batches: Any,
        axis_name: Hashable | None,
    ) -> None:
        self._loss_fn, self._params, self._args = loss_fn, params, args
        self._terms, self._active = terms, active
        self._has_aux, self._micro_batches, self._axis_name = has_aux, micro_batches, axis_name
        self.leaves = jax.tree.leaves(params)
        if not self.leaves or not all(
            jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in self.leaves
        ):
            raise TypeError(
                "params must hold arrays of real floats alone, such as nnx.state(model, nnx.Param)"
            )
        self.dtype = wide_dtype(*self.leaves)

    def values(self) -> tuple[Float[Array, "terms"], Any]:
        """The raw losses, NaN where absent, and the function's auxiliary result."""

        def evaluate(*batch: Any) -> tuple[Array, Any]:
            losses, aux = self._call(self._params, batch)
            check_losses(self._terms, losses, [not is_traced(on) and on for on in self._active])
            found = (losses.get(term.name) for term in self._terms)
            return jnp.stack([jnp.asarray(jnp.nan if x is None else x, float) for x in found]), aux

        if self._micro_batches is None:
            raw, aux = evaluate()
        else:
            each, aux = jax.lax.map(evaluate, self._micro_batches)
            raw = each.sum(axis=0)
        return self._mean(raw), aux

    def apart(self) -> list[Float[Array, "terms ..."]]:
        """Each normalised loss's gradient, stacked; 0 for an inactive term."""

        def stacked(*batch: Any) -> list[Array]:
            each = [self._if_active(index, 1.0, batch) for index in range(len(self._terms))]
            return [jnp.stack(parts) for parts in zip(*each, strict=True)]

        return self._total(stacked)

    def together(self, weights: Float[Array, "terms"]) -> list[Array]:
        """The weighted sum's gradient. Only a term that may be inactive has a backward of its own."""
        certain = {i: weights[i] for i, on in enumerate(self._active) if not is_traced(on) and on}
        uncertain = [index for index, on in enumerate(self._active) if is_traced(on)]

        def summed(*batch: Any) -> list[Array]:
            rest = [self._if_active(index, weights[index], batch) for index in uncertain]
            return [
                sum(parts, own)
                for own, *parts in zip(self._gradient(certain, batch), *rest, strict=True)
            ]

        return self._total(summed)

    def as_params(self, leaves: Sequence[Array]) -> Any:
        pairs = zip(leaves, self.leaves, strict=True)
        return jax.tree.unflatten(
            jax.tree.structure(self._params),
            [leaf.astype(jnp.result_type(param)) for leaf, param in pairs],
        )

    def marks(self, shared: Any) -> list[bool]:
        """For each leaf, whether it is shared. `shared` is a tree prefix of bools, or gives one."""
        if shared is None:
            return [True] * len(self.leaves)
        prefix = shared(self._params) if callable(shared) else shared
        try:
            marks = jax.tree.leaves(jax.tree.broadcast(prefix, self._params))
        except ValueError as error:
            raise ValueError(
                f"shared must be a tree of bools that matches params: {error}"
            ) from None
        if not all(isinstance(mark, bool) for mark in marks) or not any(marks):
            raise ValueError("shared must hold True or False alone, and True for some parameter")
        return marks

    def _call(self, params: Any, batch: tuple[Any, ...]) -> tuple[Any, Any]:
        result = self._loss_fn(params, *batch, *self._args)
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                "with has_aux=True, loss_fn must return a pair: the losses, and anything"
            )
        return result if self._has_aux else (result, None)

    def _gradient(self, weights: Mapping[int, Any], batch: tuple[Any, ...]) -> list[Array]:
        """The other losses get no cotangent at all, where one of 0 would let their NaN through."""

        def loss(params: Any) -> Array:
            losses, total = self._call(params, batch)[0], jnp.zeros(())
            for index, weight in weights.items():
                term = self._terms[index]
                if (raw := losses.get(term.name)) is not None:
                    total += jnp.asarray(raw, float) * (weight / term.scale)
            return self._mean(total)

        grads = jax.tree.leaves(jax.grad(loss)(self._params))
        return [self._mean(grad.astype(self.dtype)) for grad in grads]

    def _if_active(self, index: int, weight: Any, batch: tuple[Any, ...]) -> list[Array]:
        return when(
            self._active[index],
            partial(self._gradient, {index: weight}, batch),
            lambda: [jnp.zeros_like(leaf, self.dtype) for leaf in self.leaves],
        )

    def _total(self, gradient: Callable[..., list[Array]]) -> list[Array]:
        if self._micro_batches is None:
            return gradient()
        first = jax.tree.map(lambda leaf: leaf[0], self._micro_batches)
        zeros = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in jax.eval_shape(gradient, first)]

        def add(total: list[Array], batch: Any) -> tuple[list[Array], None]:
            return jax.tree.map(jnp.add, total, gradient(batch)), None

        return jax.lax.scan(add, zeros, self._micro_batches)[0]

    def _mean(self, value: Array) -> Array:
        return value if self._axis_name is None else jax.lax.pmean(value, self._axis_name)
