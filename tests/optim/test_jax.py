import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from transformers import GPT2Config

from experiments.port_gpt2._model import Gpt2
from jax_impl.optim import SLAB_RULES, load_state, save_state, slab_adamw, step_stats
from tests.helpers.slab_groups import GOLDEN, group_of


def make_params(dtype=jnp.float32, layers=2):
    return {
        "layers": [{"attn": {"kernel": jnp.ones((2, 2), dtype), "bias": jnp.ones(2, dtype)}}]
        * layers
    }


def train(tx, params, state, steps):
    @jax.jit
    def step(params, state, index):
        grads = jax.tree.map(lambda p: jnp.sin(p + index).astype(p.dtype), params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for index in steps:
        params, state = step(params, state, index)
    return params, state


def test_the_golden_names_get_their_groups():
    params = {}
    for name in GOLDEN:
        *path, leaf = name.split(".")
        node = params
        for segment in path:
            node = node.setdefault(segment, {})
        node[leaf] = jnp.ones(2)
    assert group_of(slab_adamw({"params": params}, rules=SLAB_RULES).plan) == GOLDEN


@pytest.mark.slow
def test_an_nnx_model_is_grouped_and_trains_under_nnx_optimizer():
    model = Gpt2(
        GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=2, n_head=2), {}, nnx.Rngs(0)
    )
    tx = slab_adamw(nnx.state(model, nnx.Param), 0.01, freeze={"wpe": None})
    roles = [f"slab{n}/{role}" for n in range(2) for role in ("attn", "mlp", "norm", "bias")]
    assert [group.name for group in tx.plan] == ["shared/embedding", "shared/norm", *roles]
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(1.0), tx), wrt=nnx.Param)
    positions = model.wpe.embedding[...]

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.square(m(jnp.array([[1, 2]]))).mean())(model)
        optimizer.update(model, grads)
        return loss

    assert step(model, optimizer) > step(model, optimizer)
    np.testing.assert_array_equal(model.wpe.embedding[...], positions)


def test_a_linen_models_automatic_names_are_grouped():
    class EncoderBlock(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4)(linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x)))

    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            return EncoderBlock()(EncoderBlock()(linen.Embed(5, 4)(tokens)))

    shapes = jax.eval_shape(Model().init, jax.random.key(0), jnp.zeros((1, 2), int))
    roles = [f"slab{n}/{role}" for n in range(2) for role in ("attn", "mlp", "norm", "bias")]
    assert [group.name for group in slab_adamw(shapes).plan] == ["shared/embedding", *roles]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(tmp_path, dtype):
    params = make_params(dtype)
    tx = slab_adamw(
        params, optax.linear_schedule(0.1, 0, 9), warmup={"bias": 6}, freeze={"layers.0": 4}
    )
    halfway, state = train(tx, params, tx.init(params), range(3))
    save_state(tmp_path / "state", state)
    resumed = train(tx, halfway, load_state(tmp_path / "state"), range(3, 8))
    chex.assert_trees_all_equal(resumed, train(tx, params, tx.init(params), range(8)), strict=True)


def test_a_gradient_of_none_or_a_false_flag_leaves_a_parameter_alone():
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    tx = slab_adamw(params)
    by_none = tx.update(params | {"b": None}, tx.init(params), params)
    by_flag = tx.update(
        params | {"b": jnp.full(2, jnp.nan)}, tx.init(params), params, has_grad={"b": False}
    )
    chex.assert_trees_all_equal(by_none, by_flag)
    assert (by_none[0]["a"].all(), by_none[0]["b"].any()) == (True, False)
    assert by_none[1].moments["shared/other"]["b"].count == 0


@pytest.mark.parametrize(
    ("value", "grad", "dtype", "expected"),
    [
        (1.0, 1.0, jnp.bfloat16, (2, 2, 0, 0)),
        (0.0, 0.0, jnp.float32, (0, 0, 0, 0)),
        (0.0, 1.0, jnp.float32, (2, 2e-4, 1, math.inf)),
        (1.0, math.nan, jnp.float32, (math.nan,) * 4),
    ],
    ids=["lost to rounding", "0/0", "x/0", "NaN"],
)
def test_statistics_at_the_edges(value, grad, dtype, expected):
    params = {"w": jnp.full(4, value, dtype)}
    grads = {"w": jnp.full(4, grad, dtype)}
    tx = slab_adamw(params, 1e-4)
    stats = jax.jit(lambda p, g: step_stats(p, g, tx.update(g, tx.init(p), p)[0]))(params, grads)
    assert tuple(map(float, stats.groups["shared/other"])) == pytest.approx(
        (*expected, 1, 4), rel=1e-4, nan_ok=True
    )
    assert {type(value) for value in stats.flatten().values()} == {float}


def test_wrong_states_files_and_names_are_refused(tmp_path):
    params, fewer = make_params(), make_params(layers=1)
    tx = slab_adamw(params)
    with pytest.raises(ValueError, match="lacks the group slab1/attn"):
        tx.update(params, slab_adamw(fewer).init(fewer), params)
    with pytest.raises(ValueError, match=r"did you mean 'layers.0.attn.bias'"):
        tx.update(params, tx.init(params), params, has_grad={"layers.0.atn.bias": True})
    with pytest.raises(ValueError, match="pass the same tree"):
        tx.update(params, tx.init(params), fewer)
    with pytest.raises(ValueError, match="params is None"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"grads lacks parameters, such as 'layers.1"):
        tx.update(fewer, tx.init(params), params)
    save_state(path := tmp_path / "state", tx.init(params))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="state cannot be read"):
        load_state(path)


def test_it_works_in_bfloat16_inside_optaxs_wrappers():
    params = make_params(jnp.bfloat16)
    injected = optax.inject_hyperparams(lambda lr, decay: slab_adamw(params, lr, decay))(0.125, 0.5)
    results = [
        train(tx, params, tx.init(params), range(3))[0]
        for tx in (optax.apply_if_finite(injected, 1), slab_adamw(params, 0.125, 0.5))
    ]
    chex.assert_trees_all_equal(*results, strict=True)


@pytest.mark.parametrize("rate", [1e-3, optax.constant_schedule(1e-3)], ids=["number", "schedule"])
def test_a_rate_in_the_parameters_place_is_named(rate):
    with pytest.raises(TypeError, match="the first argument is the parameters"):
        slab_adamw(rate)


def test_under_multi_steps_a_gradient_from_any_micro_batch_counts():
    params = {"a": jnp.ones((2, 2)), "b": jnp.ones(2), "c": jnp.ones(2)}
    tx = slab_adamw(params, 0.1)
    accumulating = optax.MultiSteps(tx, 2)
    state = accumulating.init(params)
    for has_b in True, False:
        grads = params | {"b": params["b"] * has_b, "c": jnp.zeros(2)}
        updates, state = jax.jit(accumulating.update)(
            grads, state, params, has_grad={"b": has_b, "c": False}
        )
    mean = params | {"b": params["b"] / 2, "c": None}
    chex.assert_trees_all_close(updates, tx.update(mean, tx.init(params), params)[0])
    assert (updates["b"].all(), updates["c"].any()) == (True, False)


def test_tree_map_params_is_refused_by_name():
    params = {"a": jnp.ones(2)}
    tx = slab_adamw(params)
    with pytest.raises(ValueError, match=r"optax\.tree_map_params"):
        optax.tree_map_params(tx, jnp.zeros_like, tx.init(params))
