"""A loss function's values and gradients, over all micro-batches and devices."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.balance._branches import cond, is_traced
from jax_impl.balance._geometry import all_finite
from jax_impl.balance._parameters import unflatten_like
from jax_impl.balance._trunk import Features
from twinspec.balance import LossTerm, check_losses

# The leaves of a gradient at the parameters, and then at the features. They are at least float32.
Gradient = tuple[list[Array], list[Array]]
# What one call of the loss function gets after the parameters: its features and its micro-batch, if any.
Inputs = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Objective:
    """With features, a gradient at the parameters covers only the paths that avoid them."""

    loss_fn: Callable[..., Any]
    params: Any
    args: tuple[Any, ...]
    terms: Sequence[LossTerm]
    active: Sequence[Any]
    is_frozen: bool  # whether the step keeps the last weights, as a line search does
    has_aux: bool
    micro_batches: Any
    axis_name: Hashable | None
    features: Features | None

    @cached_property
    def dtype(self) -> Any:
        return wide_dtype(*jax.tree.leaves((self.params, self._inputs[0])))

    def values(self) -> tuple[Float[Array, "terms"], Any]:
        """The raw losses, NaN where absent, and the function's auxiliary result."""

        def evaluate(inputs: Inputs) -> tuple[Array, Any]:
            losses, aux = self._call(self.params, *inputs)
            check_losses(self.terms, losses, [not is_traced(on) and on for on in self.active])
            values = [self._value(losses, index, inputs) for index in range(len(self.terms))]
            return jnp.stack(values), aux

        if self.micro_batches is None:
            raw, aux = evaluate(self._inputs)
        else:
            each, aux = jax.lax.map(evaluate, self._inputs)
            raw = each.sum(axis=0)
        return self._mean(raw), aux

    def check_features_are_used(self) -> None:
        """Losses that compute the trunk themselves would be summed without any balancing."""
        if not self.features:
            return
        pairs = zip(self.terms, self.active, strict=True)
        names, inputs = [term.name for term, on in pairs if is_traced(on) or on], self._inputs
        if self.micro_batches is not None:
            inputs = jax.tree.map(lambda leaf: leaf[0], inputs)

        def losses(features: tuple[Any, ...]) -> list[Array]:
            found = self._call(self.params, features, inputs[1])[0]
            return [
                jnp.asarray(found[name], float) for name in names if found.get(name) is not None
            ]

        values, vjp = jax.vjp(losses, inputs[0])
        backward = jax.make_jaxpr(vjp)(values).jaxpr
        used = [*backward.outvars, *(x for equation in backward.eqns for x in equation.invars)]
        if len(values) > 1 and not any(
            x is cotangent for x in used for cotangent in backward.invars
        ):
            raise ValueError(
                "no active loss depends on features; loss_fn must use the trunk's outputs, its second "
                "argument, and not compute them again"
            )

    def per_loss(self) -> list[Gradient]:
        """Each normalised loss's gradient; 0 for an inactive term."""
        return self._total(
            lambda inputs: [self._if_active(index, 1.0, inputs) for index in range(len(self.terms))]
        )

    def finite_terms(self) -> Bool[Array, "terms"]:
        """Whether each loss's gradient at the parameters is finite, in the memory of one of them."""

        def is_finite(index: int) -> Bool[Array, ""]:
            return all_finite(
                self._total(lambda inputs: [self._if_active(index, 1.0, inputs)])[0][0]
            )

        checks = [partial(is_finite, index) for index in range(len(self.terms))]
        finite: Array = jax.lax.map(lambda i: jax.lax.switch(i, checks), jnp.arange(len(checks)))
        return finite

    def summed(self, weights: Float[Array, "terms"]) -> Gradient:
        """The weighted sum's gradient. Only a term that may be inactive has a backward of its own."""
        always_active = {
            i: weights[i] for i, on in enumerate(self.active) if not is_traced(on) and on
        }
        maybe_active = [index for index, on in enumerate(self.active) if is_traced(on)]

        def gradient(inputs: Inputs) -> list[Gradient]:
            rest = [self._if_active(index, weights[index], inputs) for index in maybe_active]
            own = self._gradient(always_active, inputs)
            return [jax.tree.map(lambda first, *others: sum(others, first), own, *rest)]

        return self._total(gradient)[0]

    def as_params(self, gradient: Gradient) -> Any:
        """The whole gradient, through the trunk too, in the parameters' structure and dtypes."""
        leaves, at_features = gradient
        if self.features:
            from_trunk = jax.tree.leaves(
                self.features.vjp(unflatten_like(self.features.values, at_features))
            )
            pairs = zip(leaves, from_trunk, strict=True)
            leaves = [leaf + self._mean(more.astype(self.dtype)) for leaf, more in pairs]
        return unflatten_like(self.params, leaves)

    def feature_scale(self) -> Any:
        """The factor that makes a gradient at the features that of the mean over devices.

        The cotangent that `pmean` returns depends on whether `shard_map` tracks which values vary.
        """
        if self.axis_name is None:
            return 1
        mean_gradient = jax.grad(self._mean)(jax.lax.axis_index(self.axis_name).astype(self.dtype))
        return self._mean(1 / (mean_gradient * jax.lax.axis_size(self.axis_name)))

    @property
    def _inputs(self) -> Inputs:
        features = (self.features.values,) if self.features else ()
        return features, () if self.micro_batches is None else (self.micro_batches,)

    def _call(self, params: Any, features: tuple[Any, ...], batch: tuple[Any, ...]) -> Any:
        result = self.loss_fn(params, *features, *batch, *self.args)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                "with has_aux=True, loss_fn must return a pair: the losses, and anything"
            )
        return result if self.has_aux else (result, None)

    def _value(self, losses: Any, index: int, inputs: Inputs) -> Float[Array, ""]:
        """A line search differentiates this value, and must not reach an inactive term's NaN."""
        name, is_active = self.terms[index].name, self.active[index]
        value = jnp.asarray(jnp.nan if losses.get(name) is None else losses[name], float)
        if not is_traced(is_active):
            return value if is_active else jax.lax.stop_gradient(value)
        if not self.is_frozen or losses.get(name) is None:
            return value
        frozen = jax.lax.stop_gradient(value)
        return cond(
            is_active,
            lambda: jnp.asarray(self._call(self.params, *inputs)[0][name], float),
            lambda: frozen,
        )

    def _gradient(self, weights: Mapping[int, Any], inputs: Inputs) -> Gradient:
        """The other losses get no cotangent at all, since a zero one would propagate their NaN."""

        def loss(params: Any, features: tuple[Any, ...]) -> Array:
            losses, total = self._call(params, features, inputs[1])[0], jnp.zeros(())
            for index, weight in weights.items():
                term = self.terms[index]
                if (raw := losses.get(term.name)) is not None:
                    total += jnp.asarray(raw, float) * (weight / term.scale)
            return self._mean(total)

        at_params, at_features = (
            [grad.astype(self.dtype) for grad in jax.tree.leaves(grads)]
            for grads in jax.grad(loss, (0, 1))(self.params, inputs[0])
        )
        return list(map(self._mean, at_params)), at_features

    def _if_active(self, index: int, weight: Any, inputs: Inputs) -> Gradient:
        leaves = jax.tree.leaves(self.params), jax.tree.leaves(inputs[0])
        return cond(
            self.active[index],
            partial(self._gradient, {index: weight}, inputs),
            lambda: jax.tree.map(lambda leaf: jnp.zeros_like(leaf, self.dtype), leaves),
        )

    def _total(self, gradients: Callable[[Inputs], list[Gradient]]) -> list[Gradient]:
        """Sums the micro-batches' gradients at the parameters, and stacks those at the features."""
        if self.micro_batches is None:
            return gradients(self._inputs)
        shapes = jax.eval_shape(gradients, jax.tree.map(lambda leaf: leaf[0], self._inputs))
        zeros = [[jnp.zeros(x.shape, x.dtype) for x in at_params] for at_params, _ in shapes]

        def add(totals: list[Any], inputs: Inputs) -> tuple[list[Any], list[Any]]:
            at_params, at_features = map(list, zip(*gradients(inputs), strict=True))
            return jax.tree.map(jnp.add, totals, at_params), at_features

        return list(zip(*jax.lax.scan(add, zeros, self._inputs), strict=True))

    def _mean(self, value: Array) -> Array:
        return value if self.axis_name is None else jax.lax.pmean(value, self.axis_name)
