"""A loss function's values and gradients, over all micro-batches and devices."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.balance._branches import cond, is_traced
from jax_impl.balance._geometry import all_finite
from jax_impl.balance._parameters import unflatten_like
from jax_impl.balance._trunk import Features
from twinspec.balance import LossTerm, OptionalLoss, check_losses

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
    shares: Sequence[Any] = ()  # of the devices that have each term

    @cached_property
    def dtype(self) -> Any:
        return wide_dtype(*jax.tree.leaves((self.params, self._inputs[0])))

    def values(self) -> tuple[Float[Array, "terms"], list[Any], Any]:
        """The raw losses, NaN where there is none; their `shares`; and the auxiliary result."""

        def evaluate(inputs: Inputs) -> tuple[Array, list[Any], Any]:
            losses, aux = self._call(self.params, *inputs)
            check_losses(self.terms, losses, [not is_traced(on) and on for on in self.active])
            values = [self._value(losses, index, inputs) for index in range(len(self.terms))]
            # A list's length survives `lax.map`, so what is known while tracing stays static.
            flags = [_flags(losses.get(term.name, jnp.nan)) for term in self.terms]
            return jnp.stack(values), flags, aux

        if self.micro_batches is None:
            raw, flags, aux = evaluate(self._inputs)
        else:
            each, flags, aux = jax.lax.map(evaluate, self._inputs)
            raw = each.sum(axis=0)
        shares = [self._share(found) for found in flags]
        divisors = jnp.array(shares, float)
        means = self._mean(raw) / jnp.where(divisors > 0, divisors, 1)
        return jnp.where(divisors > 0, means, jnp.nan), shares, aux

    def with_shares(self, shares: Sequence[Any]) -> Self:
        """Leaves out the terms that no device has, and averages each other over those that do."""
        pairs = zip(self.active, shares, strict=True)
        active = [False if on is False or x is False else on & (x > 0) for on, x in pairs]
        return replace(self, active=active, shares=shares)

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
            return [_or_zero(found[name]) for name in names if name in found]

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

    def _share(self, flags: list[Any] | None) -> Any:
        if not flags:
            return flags is not None
        return self._mean(flags[0].any().astype(float))

    def _loss(self, losses: Any, name: str, params: Any, inputs: Inputs) -> Float[Array, ""]:
        """One of `losses`. If it is not present it is 0, and so is its gradient, whatever it held."""
        if isinstance(loss := losses[name], OptionalLoss):
            # Selecting the loss alone would multiply its NaN derivatives by a cotangent of zero.
            params, features = jax.tree.map(
                lambda x: jnp.where(loss.present, x, jax.lax.stop_gradient(x)), (params, inputs[0])
            )
            return _or_zero(self._call(params, features, inputs[1])[0][name])
        return _or_zero(loss)

    def _value(self, losses: Any, index: int, inputs: Inputs) -> Float[Array, ""]:
        """A line search differentiates this value, and must not reach an inactive term's NaN."""
        name, is_active = self.terms[index].name, self.active[index]
        value = _or_zero(losses.get(name, jnp.nan))
        if name not in losses or (is_traced(is_active) and not self.is_frozen):
            return value

        def differentiable() -> Array:
            found = self._call(self.params, *inputs)[0] if is_traced(is_active) else losses
            return self._loss(found, name, self.params, inputs) if self.is_frozen else value

        frozen = jax.lax.stop_gradient(value)
        return cond(is_active, differentiable, lambda: frozen)

    def _gradient(self, weights: Mapping[int, Any], inputs: Inputs) -> Gradient:
        """The other losses get no cotangent at all, since a zero one would propagate their NaN."""

        def loss(params: Any, features: tuple[Any, ...]) -> Array:
            losses, total = self._call(params, features, inputs[1])[0], jnp.zeros(())
            for index, weight in weights.items():
                if (term := self.terms[index]).name in losses:
                    raw = self._loss(losses, term.name, params, (features, inputs[1]))
                    total += raw * (weight / term.scale / self.shares[index])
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


def _flags(loss: Any) -> list[Bool[Array, ""]] | None:
    """None for a loss of None, an empty list for a plain one, and otherwise its `present`."""
    if isinstance(loss, OptionalLoss) and loss.value is not None:
        return [jnp.asarray(loss.present)]
    return None if loss is None or isinstance(loss, OptionalLoss) else []


def _or_zero(loss: Any) -> Float[Array, ""]:
    if isinstance(loss, OptionalLoss):
        return jnp.where(loss.present, _or_zero(loss.value), 0)
    return jnp.asarray(0 if loss is None else loss, float)
