"""The scalar settings that may be traced, so that a schedule needs no second compilation."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Real

from twinspec.checks import check_array
from twinspec.distill import LossSettings

Scalar: TypeAlias = float | Real[Array, ""]

# Replaces an array in the static settings. It is valid for each of them, and switches no term off.
_PLACEHOLDER = 0.5


class Coefficients(NamedTuple):
    fallback_weight: Float[Array, ""]
    ce_weight: Float[Array, ""]
    z_weight: Float[Array, ""]
    temperature: Float[Array, ""]
    label_smoothing: Float[Array, ""]

    @property
    def are_valid(self) -> Bool[Array, ""]:
        values = jnp.stack(self)
        in_range = (jnp.isfinite(values) & (values >= 0)).all()
        return in_range & (self.temperature > 0) & (self.label_smoothing <= 1)


def split_settings(**given: Any) -> tuple[LossSettings, dict[str, Array]]:
    """Returns the static settings, and the coefficients that are arrays. Checks all concrete values."""
    arrays = {
        name: given[name]
        for name in Coefficients._fields
        if isinstance(given[name], jax.Array | np.ndarray)
    }
    for name, array in arrays.items():
        check_array(name, array, "any", ())
    concrete: dict[str, Any] = {
        n: float(x) for n, x in arrays.items() if not isinstance(x, jax.core.Tracer)
    }
    placeholders: dict[str, Any] = dict.fromkeys(arrays, _PLACEHOLDER)
    LossSettings(**given | placeholders | concrete)  # Raises for a bad value.
    return LossSettings(**given | placeholders), arrays


def build_coefficients(
    settings: LossSettings, arrays: Mapping[str, Array], dtype: DTypeLike
) -> Coefficients:
    values = (
        _constant(name, arrays[name]) if name in arrays else getattr(settings, name)
        for name in Coefficients._fields
    )
    return Coefficients(*(jnp.asarray(value, dtype) for value in values))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(name: str, value: Array) -> Array:
    return value


@_constant.defjvp
def _refuse_derivative(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"bucket_loss has no derivative in {name}; pass jax.lax.stop_gradient({name})"
    )
