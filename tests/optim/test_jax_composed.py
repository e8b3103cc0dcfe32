"""`slab_adamw` beside other optimizers, and the statistics of layers that `scan` has stacked."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jax_impl.optim import slab_adamw, step_stats

pytestmark = pytest.mark.usefixtures("x64")


def make_params():
    keys = iter(jax.random.split(jax.random.key(0), 9))

    def layer():
        shapes = {"kernel": (4, 4), "bias": (4,)}
        return {name: jax.random.normal(next(keys), shape) for name, shape in shapes.items()}

    return {"layers": [{"mlp": layer()}, {"mlp": layer()}], "head": layer()}


def train(tx, params):
    def step(carry, number):
        params, state = carry
        updates, state = tx.update(
            jax.tree.map(lambda x: jnp.sin(x * number), params), state, params
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(1.0, 11))[0][0]


def by_rank(tree):
    return jax.tree.map(lambda x: "muon" if x.ndim == 2 and len(x) == 4 else "adam", tree)


@pytest.mark.parametrize("kind", ["by leaf", "by branch", "nnx"])
def test_beside_muon_it_gives_what_adamw_gives(kind):
    params, labels = make_params(), by_rank
    if kind == "by branch":
        labels = {"layers": by_rank(params["layers"][:1]) + ["other"], "head": "adam"}  # noqa: RUF005
    if kind == "nnx":
        layers = (nnx.Linear(n, 4, param_dtype=float, rngs=nnx.Rngs(0)) for n in (3, 4))
        params = nnx.state(nnx.Sequential(*layers), nnx.Param)

    def decay(step):
        return 0.3 / (1.0 + step)

    def adamw(learning_rate):
        mask = lambda tree: jax.tree.map(lambda x: x.ndim == 2, tree)  # noqa: E731
        decayed = optax.inject_hyperparams(optax.add_decayed_weights, static_args="mask")
        scaled = optax.scale_by_learning_rate(learning_rate)
        return optax.chain(optax.scale_by_adam(), decayed(decay, mask=mask), scaled)

    others = {"muon": optax.contrib.muon(0.02), "other": optax.sgd(0.1)}
    ours, plain = (
        train(optax.partition(others | {"adam": adam}, labels), params)
        for adam in (slab_adamw(params, 0.01, decay), adamw(0.01))
    )
    chex.assert_trees_all_close(ours, plain, atol=1e-10, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_stacked_layers_have_the_statistics_of_separate_ones(axis):
    def stack(tree):
        return tree | {"layers": jax.tree.map(lambda *xs: jnp.stack(xs, axis), *tree["layers"])}

    params = make_params()
    trees = params, jax.tree.map(jnp.sin, params), jax.tree.map(jnp.cos, params)
    expected, found = (
        step_stats(*given, plan=slab_adamw(given[0], freeze={"bias": 3}).plan, step=0, **options)
        for given, options in [(trees, {}), ([*map(stack, trees)], {"stacked": {"layers": axis}})]
    )
    assert found.flatten() == pytest.approx(expected.flatten(), rel=1e-12)
    assert found.slabs["slab1"].elements == 20
    with pytest.raises(ValueError, match=r"starts no parameter's name.*layers"):
        step_stats(*trees, stacked="layer")
    with pytest.raises(ValueError, match="not one stack along axis 2"):
        step_stats(*map(stack, trees), stacked={"layers": 2})
