"""Both sides' memories behind one NumPy interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jax_impl import memory as jax_side
from torch_impl import memory as torch_side

TOKENS = ("q", "k", "v", "lr", "momentum", "decay", "mask")


class Side:
    def __init__(self, package):
        self.package = package

    def __getattr__(self, name):
        return getattr(self.package, name)

    def convert(self, tree):
        array = torch.tensor if self.package is torch_side else jnp.asarray
        return jax.tree.map(lambda x: array(x) if isinstance(x, np.ndarray) else x, tree)

    def make(self, kind, *args, **options):
        """A module in float64."""
        if self.package is torch_side:
            return getattr(torch_side, kind)(*args, **options).double()
        if kind != "SlotReader":
            options |= {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64}
        return getattr(jax_side, kind)(*args, **options)

    def scan(self, case, span=slice(None), state=None, **options):
        given = self.convert({name: case[name][:, span] for name in TOKENS})
        state = state or self.package.init_state(self.convert(case["weights"]))
        options = {"chunk_size": case["chunk_size"]} | options
        return self.package.memory_scan(state=state, **given | options)


both_sides = pytest.mark.parametrize(
    "side", [Side(torch_side), Side(jax_side)], ids=["torch", "jax"]
)


def plain(tree):
    return jax.tree.map(lambda x: np.asarray(x.detach() if torch.is_tensor(x) else x), tree)


def assert_same(found, expected, tolerance=1e-12):
    def check(left, right):
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(check, plain(found), plain(expected))
