"""The bucket loss under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_impl.distill import bucket_loss
from parity.twins.distill import call
from parity.twins.distill.cases import CASES, ordinary

pytestmark = pytest.mark.usefixtures("x64")


def loss(hidden, case, **options):
    return call(bucket_loss, case | {"hidden": hidden}, **options).loss


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda h, case: jax.lax.map(lambda h: f(h, case), h[None])[0]),
    ],
    ids=["jit of grad", "grad of jit", "checkpoint", "scan"],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.slow
def test_transformations_keep_the_gradient(transform, reduction):
    def loss(hidden, case):
        return jnp.sin(call(bucket_loss, case | {"hidden": hidden}, reduction=reduction).loss).sum()

    case = CASES["garbage under the mask"]()
    expected = jax.grad(loss)(case["hidden"], case)
    assert expected.any()
    np.testing.assert_allclose(
        transform(loss)(case["hidden"], case), expected, atol=1e-14, equal_nan=False
    )


def test_vmap_gives_each_example_its_own_result():
    cases = [CASES[name]() for name in ("ordinary", "garbage under the mask", "nothing scored")]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *cases)
    step = jax.value_and_grad(lambda hidden, case: loss(hidden, case, chunk_size=3))
    losses, grads = jax.vmap(step)(stacked["hidden"], stacked)
    for index, case in enumerate(cases):
        expected_loss, expected_grad = step(case["hidden"], case)
        np.testing.assert_allclose(losses[index], expected_loss, atol=1e-14, equal_nan=False)
        np.testing.assert_allclose(grads[index], expected_grad, atol=1e-14, equal_nan=False)


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_derivative_raises(outer, reduction):
    case = ordinary()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        outer(jax.grad(lambda h: loss(h, case, reduction=reduction).sum()))(case["hidden"])


@pytest.mark.slow
def test_scheduled_settings_are_traced_once_and_give_the_static_results():
    case, traces = CASES["label fallback"](), []

    @jax.jit
    def step(settings):
        traces.append(1)
        return jax.value_and_grad(loss)(case["hidden"], case, **settings)

    names = "temperature", "label_smoothing", "ce_weight", "fallback_weight", "z_weight"
    for values in (2.0, 0.1, 0.5, 0.3, 0.01), (1.0, 0.0, 0.0, 0.0, 0.0):
        settings = dict(zip(names, values, strict=True))
        expected = jax.value_and_grad(loss)(case["hidden"], case, **settings)
        for found, wanted in zip(step(settings), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-13, equal_nan=False)
    assert np.isnan(step(settings | {"temperature": -1.0})[0])
    assert len(traces) == 1
    with pytest.raises(ValueError, match=r"temperature is -1\.0"):
        loss(case["hidden"], case, temperature=jnp.array(-1.0))


@pytest.mark.parametrize("name", ["temperature", "ce_weight"])
def test_a_derivative_in_a_setting_raises_and_is_not_0(name):
    case = ordinary()
    with pytest.raises(NotImplementedError, match=f"no derivative in {name}"):
        jax.grad(lambda value: loss(case["hidden"], case, **{name: value}))(2.0)


@pytest.mark.parametrize(("argnums", "products"), [(None, 1), (0, 2), ((0, 1), 3)])
def test_the_head_is_multiplied_only_as_often_as_needed(argnums, products):
    case = CASES["no teacher"]()

    def plain(hidden, head):
        return bucket_loss(hidden, head, None, labels=case["labels"]).loss

    fn = plain if argnums is None else jax.value_and_grad(plain, argnums)
    assert str(jax.make_jaxpr(fn)(case["hidden"], case["head"])).count("dot_general") == products


@pytest.mark.optimized
def test_memory_for_logits_does_not_grow_with_positions():
    def scratch(positions):
        step = jax.grad(lambda h, w, y: bucket_loss(h, w, None, labels=y, chunk_size=50).loss)
        arguments = jnp.ones((positions, 2)), jnp.ones((20_000, 2)), jnp.zeros(positions, int)
        return jax.jit(step).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert scratch(1000) <= 1.05 * scratch(100)


def test_a_bad_value_under_jit_gives_nan_at_its_position():
    case = ordinary()
    case["ids"][1, 2, 0] = 13
    output = jax.jit(lambda case: call(bucket_loss, case))(case)
    assert np.isnan(output.loss)
    assert np.argwhere(np.isnan(output.per_position)).tolist() == [[1, 2]]
    assert np.isnan(jax.jit(jax.grad(loss))(case["hidden"], case)[1, 2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wide", [False, True])
def test_dtypes_follow_the_student_under_strict_promotion(dtype, wide):
    case = CASES["every option, in chunks"]()
    case |= {name: case[name].astype(dtype) for name in ("hidden", "head", "embed", "proj", "bias")}
    with (
        jax.enable_x64(wide),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        value, grad = jax.value_and_grad(loss)(case["hidden"], case)
    assert (value.dtype, grad.dtype) == (jnp.float32, dtype)


def test_a_variable_as_the_head_is_named():
    with pytest.raises(TypeError, match=r"head\[\.\.\.\]"):
        bucket_loss(jnp.ones((1, 2)), nnx.Param(jnp.ones((3, 2))), None, labels=jnp.zeros(1, int))
