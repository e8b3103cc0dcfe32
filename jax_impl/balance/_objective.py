"""A loss function's values and gradients, over all micro-batches and devices."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.balance._branches import is_traced, when
from jax_impl.balance._geometry import all_finite
from jax_impl.balance._parameters import like
from jax_impl.balance._trunk import Features
from twinspec.balance import LossTerm, check_losses

# The leaves of a gradient at the parameters, and then at the features. They are float32 or wider.
Gradient = tuple[list[Array], list[Array]]
# What one call of the loss function gets after the parameters: its features and its micro-batch, if any.
Slice = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Objective:
    """With features, a gradient at the parameters covers only the paths that avoid them."""

    loss_fn: Callable[..., Any]
    params: Any
    args: tuple[Any, ...]
    terms: Sequence[LossTerm]
    active: Sequence[Any]
    is_held: bool  # whether the step keeps the last weights, as a line search does
    has_aux: bool
    micro_batches: Any
    axis_name: Hashable | None
    features: Features | None

    @cached_property
    def dtype(self) -> Any:
        return wide_dtype(*jax.tree.leaves((self.params, self._whole[0])))

    def values(self) -> tuple[Float[Array, "terms"], Any]:
        """The raw losses, NaN where absent, and the function's auxiliary result."""

        def evaluate(given: Slice) -> tuple[Array, Any]:
            losses, aux = self._call(self.params, *given)
            check_losses(self.terms, losses, [not is_traced(on) and on for on in self.active])
            found = [self._value(losses, index, given) for index in range(len(self.terms))]
            return jnp.stack(found), aux

        if self.micro_batches is None:
            raw, aux = evaluate(self._whole)
        else:
            each, aux = jax.lax.map(evaluate, self._whole)
            raw = each.sum(axis=0)
        return self._mean(raw), aux

    def per_loss(self) -> list[Gradient]:
        """Each normalised loss's gradient; 0 for an inactive term."""
        return self._total(
            lambda given: [self._if_active(index, 1.0, given) for index in range(len(self.terms))]
        )

    def finite_terms(self) -> Bool[Array, "terms"]:
        """Whether each loss's gradient at the parameters is finite, in the memory of one of them."""

        def is_finite(index: int) -> Bool[Array, ""]:
            return all_finite(self._total(lambda given: [self._if_active(index, 1.0, given)])[0][0])

        checks = [partial(is_finite, index) for index in range(len(self.terms))]
        finite: Array = jax.lax.map(lambda i: jax.lax.switch(i, checks), jnp.arange(len(checks)))
        return finite

    def summed(self, weights: Float[Array, "terms"]) -> Gradient:
        """The weighted sum's gradient. Only a term that may be inactive has a backward of its own."""
        certain = {i: weights[i] for i, on in enumerate(self.active) if not is_traced(on) and on}
        uncertain = [index for index, on in enumerate(self.active) if is_traced(on)]

        def gradient(given: Slice) -> list[Gradient]:
            rest = [self._if_active(index, weights[index], given) for index in uncertain]
            own = self._gradient(certain, given)
            return [jax.tree.map(lambda first, *others: sum(others, first), own, *rest)]

        return self._total(gradient)[0]

    def as_params(self, gradient: Gradient) -> Any:
        """The whole gradient, through the trunk too, in the parameters' structure and dtypes."""
        leaves, at_features = gradient
        if self.features:
            pulled = jax.tree.leaves(self.features.pull(like(self.features.values, at_features)))
            pairs = zip(leaves, pulled, strict=True)
            leaves = [leaf + self._mean(more.astype(self.dtype)) for leaf, more in pairs]
        return like(self.params, leaves)

    def feature_scale(self) -> Any:
        """Times this, a gradient at the features is that of the mean over devices.

        What `pmean` hands back depends on whether `shard_map` tracks which values vary.
        """
        if self.axis_name is None:
            return 1
        slope = jax.grad(self._mean)(jax.lax.axis_index(self.axis_name).astype(self.dtype))
        return self._mean(1 / (slope * jax.lax.axis_size(self.axis_name)))

    @property
    def _whole(self) -> Slice:
        features = (self.features.values,) if self.features else ()
        return features, () if self.micro_batches is None else (self.micro_batches,)

    def _call(self, params: Any, features: tuple[Any, ...], batch: tuple[Any, ...]) -> Any:
        result = self.loss_fn(params, *features, *batch, *self.args)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                "with has_aux=True, loss_fn must return a pair: the losses, and anything"
            )
        return result if self.has_aux else (result, None)

    def _value(self, losses: Any, index: int, given: Slice) -> Float[Array, ""]:
        """A line search differentiates it, and that must not reach an inactive term, which may be NaN."""
        name, is_active = self.terms[index].name, self.active[index]
        value = jnp.asarray(jnp.nan if losses.get(name) is None else losses[name], float)
        if not is_traced(is_active):
            return value if is_active else jax.lax.stop_gradient(value)
        if not self.is_held or losses.get(name) is None:
            return value
        frozen = jax.lax.stop_gradient(value)
        return when(
            is_active,
            lambda: jnp.asarray(self._call(self.params, *given)[0][name], float),
            lambda: frozen,
        )

    def _gradient(self, weights: Mapping[int, Any], given: Slice) -> Gradient:
        """The other losses get no cotangent at all, where one of 0 would let their NaN through."""

        def loss(params: Any, features: tuple[Any, ...]) -> Array:
            losses, total = self._call(params, features, given[1])[0], jnp.zeros(())
            for index, weight in weights.items():
                term = self.terms[index]
                if (raw := losses.get(term.name)) is not None:
                    total += jnp.asarray(raw, float) * (weight / term.scale)
            return self._mean(total)

        at_params, at_features = (
            [grad.astype(self.dtype) for grad in jax.tree.leaves(grads)]
            for grads in jax.grad(loss, (0, 1))(self.params, given[0])
        )
        return list(map(self._mean, at_params)), at_features

    def _if_active(self, index: int, weight: Any, given: Slice) -> Gradient:
        leaves = jax.tree.leaves(self.params), jax.tree.leaves(given[0])
        return when(
            self.active[index],
            partial(self._gradient, {index: weight}, given),
            lambda: jax.tree.map(lambda leaf: jnp.zeros_like(leaf, self.dtype), leaves),
        )

    def _total(self, gradients: Callable[[Slice], list[Gradient]]) -> list[Gradient]:
        """Over the micro-batches: added at the parameters, and stacked at the features."""
        if self.micro_batches is None:
            return gradients(self._whole)
        shapes = jax.eval_shape(gradients, jax.tree.map(lambda leaf: leaf[0], self._whole))
        zeros = [[jnp.zeros(x.shape, x.dtype) for x in at_params] for at_params, _ in shapes]

        def add(totals: list[Any], given: Slice) -> tuple[list[Any], list[Any]]:
            at_params, at_features = map(list, zip(*gradients(given), strict=True))
            return jax.tree.map(jnp.add, totals, at_params), at_features

        return list(zip(*jax.lax.scan(add, zeros, self._whole), strict=True))

    def _mean(self, value: Array) -> Array:
        return value if self.axis_name is None else jax.lax.pmean(value, self.axis_name)
