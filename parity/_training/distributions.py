"""Tests whether two arrays could come from one initializer, and names one that fits an array.

The tests use ranks alone, so their chance of a false alarm holds for any distribution.
"""

import math

import numpy as np
import scipy.stats

from parity._core.arrays import Array, at_precision, is_constant, narrowest, precision_of, widened

TESTS = 3
_MAX_SAMPLE = 1 << 17
# Between those of a uniform distribution (1.8), a normal one cut at 2 deviations (2.37), and a whole one.
_UNIFORM_KURTOSIS, _TRUNCATED_KURTOSIS = 2.1, 2.65
_TRUNCATED_STD = 0.8796  # of a standard normal distribution that is cut there


def chance_of(ours: Array, theirs: Array, rng: np.random.Generator) -> float:
    """The least p-value of the tests: for the whole distribution, for the scale, and for the tails."""
    precision = narrowest(precision_of(ours), precision_of(theirs))
    at = rng.choice(ours.size, min(ours.size, _MAX_SAMPLE), replace=False)
    a, b = (widened(at_precision(x.ravel()[at], precision)).real for x in (ours, theirs))
    if np.array_equal(a, b):
        return 1.0
    if not np.isfinite([a, b]).all():
        return 0.0
    if is_constant(a) or is_constant(b):
        return 0.0 if len(a) > 1 else 1.0
    centre = np.median([a, b])
    near, far = sorted((np.abs(a - centre), np.abs(b - centre)), key=np.max)
    tails = 2.0 ** (1 - int((far > near.max()).sum()))
    scale = scipy.stats.mannwhitneyu(near, far, method="asymptotic").pvalue
    return float(min(scipy.stats.ks_2samp(a, b, method="asymp").pvalue, scale, tails))


def describe(array: Array) -> str:
    x = widened(array).real
    if is_constant(x):
        return f"the constant {x.flat[0]:.6g}"
    mean = f" and mean {x.mean():.2g}" * _is_off_centre(x)
    return f"{_family(x)} with a deviation of {x.std():.3g}{mean}"


def initializer_for(array: Array, framework: str, fan_in: int | None) -> str:
    """The call in `framework` that draws such an array."""
    x, is_torch = widened(array).real, framework == "torch"
    if is_constant(x):
        value = f"{x.flat[0]:.6g}"
        return f"nn.init.constant_(w, {value})" if is_torch else f"initializers.constant({value})"
    family, std = _family(x), float(x.std())
    if family == "uniform":
        top = np.abs(x).max()
        low, high = (x.min(), x.max()) if _is_off_centre(x) else (-top, top)
        if is_torch:
            return f"nn.init.uniform_(w, {low:.3g}, {high:.3g})"
        if fan_in and low == -high:
            return f'initializers.variance_scaling({high**2 * fan_in / 3:.3g}, "fan_in", "uniform")'
        return f"lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, {low:.3g}, {high:.3g})"
    shift = f" plus {x.mean():.3g}" * _is_off_centre(x)
    if family == "normal":
        return (
            f"nn.init.normal_(w, 0, {std:.3g})" if is_torch else f"initializers.normal({std:.3g})"
        ) + shift
    uncut = std / _TRUNCATED_STD
    if is_torch:
        return f"nn.init.trunc_normal_(w, 0, {uncut:.3g}, {-2 * uncut:.3g}, {2 * uncut:.3g}){shift}"
    return f"initializers.truncated_normal({uncut:.3g}){shift}"


def _family(x: Array) -> str:
    kurtosis = scipy.stats.kurtosis(x, None, fisher=False)
    if kurtosis < _UNIFORM_KURTOSIS:
        return "uniform"
    is_cut = np.abs(x - x.mean()).max() < 2.1 * x.std() / _TRUNCATED_STD and x.size > 256
    return "truncated normal" if kurtosis < _TRUNCATED_KURTOSIS and is_cut else "normal"


def _is_off_centre(x: Array) -> bool:
    return bool(abs(x.mean()) > 4 * x.std() / math.sqrt(x.size))
