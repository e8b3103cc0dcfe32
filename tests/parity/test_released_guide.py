"""What release 0.1's porting guide promised, which was written for `rename` and `first_divergence`."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from torch import nn

import parity
from tests.helpers.ports import normal


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GELU()
        self.norm, self.fc = nn.LayerNorm(128), nn.Linear(128, 10)

    def forward(self, images):
        return self.fc(self.norm(self.act(self.stem(images)).flatten(1)))


class Port(nnx.Module):
    def __init__(self, padding="SAME", approximate=True, epsilon=1e-6):
        rngs, self.approximate = nnx.Rngs(0), approximate
        self.stem = nnx.Conv(3, 8, (3, 3), strides=2, padding=padding, rngs=rngs)
        self.norm = nnx.LayerNorm(128, epsilon=epsilon, rngs=rngs)
        self.classifier = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images):
        maps = jax.nn.gelu(self.stem(images), approximate=self.approximate)
        return self.classifier(self.norm(jnp.moveaxis(maps, -1, 1).reshape(len(maps), -1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixes", "submodule", "hint"),
    [
        ({}, "stem", "padding=[(1, 1), (1, 1)]"),
        ({"padding": 1}, "", "approximate=False"),
        ({"padding": 1, "approximate": False}, "norm", "epsilon=1e-05"),
        ({"padding": 1, "approximate": False, "epsilon": 1e-5}, None, ""),
    ],
)
def test_each_step_of_it_gives_the_same_submodule_and_hint(fixes, submodule, hint):
    images = normal(2, 3, 8, 8).astype("float32")
    report = parity.compare_modules(Original(), Port(**fixes), images, rename={"fc": "classifier"})
    assert (report.ok, report.first_divergence) == (submodule is None, submodule)
    assert hint in "".join(report.hints[:1])
