"""The checkers under study. Each says whether it would raise an alarm on a pair."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.test_util import check_grads

import parity
from experiments.gradcheck_study._problems import Function, Pair


class Trial(NamedTuple):
    alarm: bool
    evaluations: int  # calls of the functions, not counting backward passes


class Method(NamedTuple):
    """A checker. It compares two functions if `framework` is None, or else checks one's derivative."""

    framework: str | None
    accepts: Callable[..., bool]

    def run(self, pair: Pair, seed: int) -> Trial | None:
        """Run one trial. Returns None if the method does not apply to the pair."""
        calls = 0

        def counted(fn: Function) -> Function:
            def call(*args: Any) -> Any:
                nonlocal calls
                calls += 1
                return fn(*args)

            return call

        if self.framework is None:
            functions = [pair.torch_fn, pair.jax_fn]
        elif pair.custom_derivative is None:
            return None
        else:
            functions = [pair.custom_derivative[self.framework]]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            accepted = self.accepts(*map(counted, functions), pair.arguments(seed), seed)
        return Trial(not accepted, calls)


def _compare(torch_fn: Function, jax_fn: Function, args: Any, seed: int) -> bool:
    return parity.compare(torch_fn, jax_fn, *args, seed=seed).ok


def _check_gradients(framework: Any, fn: Function, args: Any, seed: int) -> bool:
    return parity.check_gradients(fn, *args, framework=framework, seed=seed).ok


def _allclose(
    dtype: type,
    rtol: float,
    atol: float,
    torch_fn: Function,
    jax_fn: Function,
    args: Any,
    seed: int,
) -> bool:
    """Apply `allclose` to the output, and to every gradient under a random cotangent."""
    args = _cast(args, dtype)
    floating = [index for index, array in enumerate(args) if array.dtype == dtype]
    tensors = [torch.tensor(array, requires_grad=array.dtype == dtype) for array in args]
    output = torch_fn(*tensors)
    cotangent: Any = np.asarray(np.random.default_rng(seed).normal(size=output.shape), dtype)
    grads = torch.autograd.grad(output, [tensors[i] for i in floating], torch.tensor(cotangent))
    with jax.enable_x64(dtype is np.float64):
        theirs, pullback = jax.vjp(jax_fn, *map(jax.numpy.asarray, args))
        their_grads = [pullback(cotangent)[index] for index in floating]
    results = zip((output.detach(), *grads), (theirs, *their_grads), strict=True)
    return all(np.allclose(np.asarray(b), a.numpy(), rtol=rtol, atol=atol) for a, b in results)


def _gradcheck(fast: bool, fn: Function, args: Any, seed: int) -> bool:
    tensors = tuple(torch.tensor(array, requires_grad=True) for array in _cast(args, np.float64))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.autograd.gradcheck(fn, tensors, fast_mode=fast, raise_exception=False)


def _check_grads(fn: Function, args: Any, _: int) -> bool:
    with jax.enable_x64(True):
        try:
            check_grads(
                fn, tuple(map(jax.numpy.asarray, _cast(args, np.float64))), 1, modes=["rev"]
            )
        except AssertionError:
            return False
    return True


def _cast(args: Any, dtype: type) -> list[Any]:
    return [array.astype(dtype) if array.dtype.kind == "f" else array for array in args]


# The finite-difference checkers run in float64 with their default steps, as their docs recommend.
METHODS = {
    "parity.compare": Method(None, _compare),
    "allclose float32, defaults": Method(None, partial(_allclose, np.float32, 1e-5, 1e-8)),
    "allclose float32, atol 1e-5": Method(None, partial(_allclose, np.float32, 1e-5, 1e-5)),
    "allclose float32, both 1e-3": Method(None, partial(_allclose, np.float32, 1e-3, 1e-3)),
    "allclose float64, defaults": Method(None, partial(_allclose, np.float64, 1e-5, 1e-8)),
    "allclose float64, both 1e-7": Method(None, partial(_allclose, np.float64, 1e-7, 1e-7)),
    "allclose float64, rtol 1e-10": Method(None, partial(_allclose, np.float64, 1e-10, 0)),
    "allclose float64, rtol 1e-10, atol 1e-12": Method(
        None, partial(_allclose, np.float64, 1e-10, 1e-12)
    ),
    "parity.check_gradients, torch": Method("torch", partial(_check_gradients, "torch")),
    "parity.check_gradients, jax": Method("jax", partial(_check_gradients, "jax")),
    "torch gradcheck, slow": Method("torch", partial(_gradcheck, False)),
    "torch gradcheck, fast": Method("torch", partial(_gradcheck, True)),
    "jax check_grads": Method("jax", _check_grads),
}
