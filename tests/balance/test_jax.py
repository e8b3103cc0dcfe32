import itertools
import subprocess
import sys
from functools import partial

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_impl.balance import Balancer, LossTerm, Ramp

TERMS = [LossTerm("fit", main=True), LossTerm("against", weight=0.7, scale=2.0)]
ROUTES = [("fixed", "sum"), ("annealing", "sum"), ("gradient_statistics", "upgrad")]
X = np.random.default_rng(0).standard_normal((8, 3))


def losses_of(w, x, normalizer=8):
    out = jnp.tanh(x @ w)
    return {
        "fit": ((out - 1) ** 2).sum() / normalizer,
        "against": ((out + 2) ** 2).sum() / normalizer,
    }


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("route", ROUTES)
def test_four_micro_batches_give_the_whole_batchs_gradient(route):
    balancer, w = Balancer(TERMS, *route), jnp.ones((3, 2))
    whole = jax.jit(partial(balancer.grad, losses_of))(w, balancer.init(), X, step=0)
    split = jax.jit(partial(balancer.grad, losses_of))(
        w, balancer.init(), step=0, micro_batches=X.reshape(4, 2, 3)
    )
    chex.assert_trees_all_close(split[:2], whole[:2], atol=1e-12, rtol=0)


PARAMS = {"trunk": X[:3], "head": X[3:6, :2]}


def trunk(params, x, *_):
    return {"wide": jnp.tanh(x @ params["trunk"]), "narrow": x @ params["trunk"][0]}


def heads(params, features, x, normalizer=8):
    return losses_of(params["head"], features["wide"] * features["narrow"][:, None], normalizer)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("route", ROUTES)
def test_micro_batches_of_features_count_as_one_long_vector(route):
    balancer = Balancer(TERMS, *route)
    step = jax.jit(partial(balancer.grad, heads, features=trunk, diagnostics=True))
    whole = step(PARAMS, balancer.init(), X, step=0)
    split = step(PARAMS, balancer.init(), step=0, micro_batches=X.reshape(4, 2, 3))
    chex.assert_trees_all_close(split, whole, atol=1e-12, rtol=0)


def test_gradients_at_features_may_be_too_small_or_large_to_square():
    balancer = Balancer(TERMS, combiner="upgrad")

    @jax.jit
    def gradient(scale):
        def losses(_, x):
            return {"fit": scale * x[0], "against": scale * (x[1] - 3 * x[0])}

        return balancer.grad(losses, jnp.ones(2), balancer.init(), step=0, features=jnp.sin)[0]

    for scale in 1e-25, 1e25:
        np.testing.assert_allclose(gradient(scale) / scale, gradient(1.0), rtol=1e-5)


@pytest.mark.parametrize("micro_batches", [None, X.reshape(4, 2, 3)])
def test_losses_that_compute_the_trunk_again_are_refused(micro_batches):
    def recomputing(params, _, x):
        return heads(params, trunk(params, x), x)

    balancer, args = Balancer(TERMS, combiner="pcgrad"), [X] if micro_batches is None else []
    step = partial(balancer.grad, jax.jit(recomputing), features=trunk, micro_batches=micro_batches)
    with pytest.raises(ValueError, match="no active loss depends on features"):
        step(PARAMS, balancer.init(), *args, step=0)


def test_a_combiner_that_is_given_as_a_weighting_is_named_as_one():
    with pytest.raises(ValueError, match="which is a combiner; pass combiner='pcgrad'"):
        Balancer(TERMS, "pcgrad")


def test_the_trunk_is_differentiated_once():
    balancer, w = Balancer(TERMS, combiner="pcgrad"), jnp.ones((3, 2))
    step = partial(
        balancer.grad, lambda w, x: losses_of(w, x), features=lambda w: jnp.sin(X * w[0, 0])
    )
    text = jax.jit(partial(step, step=0)).lower(w, balancer.init()).as_text()
    assert (text.count("stablehlo.sine"), text.count("stablehlo.cosine")) == (1, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_optaxs_lbfgs_minimises_the_objective_of_the_held_weights():
    def losses(x):
        return {"fit": (x - 1) ** 2, "against": 2 * (x + 4) ** 2, "late": jnp.sqrt(-1 - x * x)}

    terms = [*TERMS, LossTerm("late", schedule=Ramp(start=9))]
    balancer, optimizer, x = Balancer(terms, "gradient_statistics"), optax.lbfgs(), jnp.zeros(())
    _, state, _ = balancer.grad(losses, x, balancer.init(), step=0)

    def total(x):
        return balancer.grad(losses, x, state, step=0, update=False)[2].total

    def step(_, carry):
        value, grad = jax.value_and_grad(total)(carry[0])
        updates, history = optimizer.update(
            grad, carry[1], carry[0], value=value, grad=grad, value_fn=total
        )
        return carry[0] + updates, history

    x, _ = jax.lax.fori_loop(0, 5, step, (x, optimizer.init(x)))
    assert x == pytest.approx((1 - 0.7) / (1 + 0.175))


@pytest.mark.slow
def test_an_equinox_model_is_told_how_to_partition_and_then_works():
    model, balancer = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), Balancer(TERMS)

    def losses(model):
        return dict(zip(("fit", "against"), model(X[0]), strict=True))

    with pytest.raises(TypeError, match=r"params\.activation is not.*eqx\.partition"):
        balancer.grad(losses, model, balancer.init(), step=0)
    params, static = eqx.partition(model, eqx.is_inexact_array)
    grads, *_ = balancer.grad(
        lambda p: losses(eqx.combine(p, static)), params, balancer.init(), step=0
    )
    np.testing.assert_allclose(grads.layers[-1].bias, [1, 0.35], rtol=1e-6)


def on_two_devices():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    terms = [TERMS[0], LossTerm("against", schedule=Ramp(start=1))]
    for route, features in itertools.product(ROUTES, [None, trunk]):
        balancer, w = Balancer(terms, *route), PARAMS if features else jnp.ones((3, 2))
        grad = partial(balancer.grad, heads if features else losses_of, features=features)

        def step(w, x, step, grad=grad, state=balancer.init(), normalizer=8, **options):  # noqa: B008
            grads, state, report = grad(
                w, state, x, normalizer, step=step, diagnostics=True, **options
            )
            return grads, state, report.norms

        expected = jax.jit(step)(w, X, 10)
        for check in True, False:
            mapped = jax.shard_map(
                partial(step, normalizer=4, axis_name="data"),
                mesh=mesh,
                in_specs=(jax.P(), jax.P("data"), jax.P()),
                out_specs=jax.P(),
                check_vma=check,
            )
            chex.assert_trees_all_close(jax.jit(mapped)(w, X, 10), expected, atol=1e-12, rtol=0)
        spread = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
        chex.assert_trees_all_close(jax.jit(step)(w, spread, 10), expected, atol=1e-12, rtol=0)


@pytest.mark.slow
def test_two_devices_give_the_whole_batchs_gradient():
    subprocess.run([sys.executable, __file__], check=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES[::2])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good, _: good | {"agianst": 1.0}, "'agianst' is none of the terms"),
        (lambda good, _: {"fit": good["fit"]}, "lack 'against'"),
        (lambda good, w: good | {"against": w[0]}, r"'against' has shape \[2\]"),
        (lambda good, _: good | {"against": good["fit"] / 0}, "loss of 'against' is not finite"),
        (lambda good, w: good | {"against": jnp.sqrt(0 * w).sum()}, "gradient of 'against' is not"),
    ],
)
def test_an_error_names_the_term_also_under_jit(route, spoil, message):
    balancer, w = Balancer(TERMS, *route), jnp.ones((3, 2))
    step = partial(
        balancer.grad, lambda w: spoil(losses_of(w, X), w), state=balancer.init(), step=0
    )
    with pytest.raises(ValueError, match=message):
        step(w)
    with pytest.raises(ValueError, match=message):
        jax.jit(step)(w)[2].check()
    if " is not" in message:
        grad, state, _ = jax.jit(step)(w)
        assert jnp.isnan(grad).all()
        chex.assert_trees_all_equal(state, balancer.init())


def test_parameters_that_are_not_shared_get_the_weighted_sum():
    def losses(p):
        return {
            "a": p["trunk"][0] + 100 * p["head"],
            "b": p["trunk"][1] - p["trunk"][0] + p["head"],
        }

    balancer = Balancer(
        [LossTerm("a", main=True), LossTerm("b", weight=2)], combiner="protect_main"
    )
    params = {"head": jnp.zeros(()), "trunk": jnp.zeros(2)}
    shared = {"head": False, "trunk": True}
    grads, *_ = balancer.grad(losses, params, balancer.init(), step=0, shared=shared)
    chex.assert_trees_all_close(grads, {"head": 102, "trunk": np.array([1, 2])})


def test_an_nnx_model_in_bfloat16_with_an_auxiliary_result():
    graph, params = nnx.split(nnx.Linear(3, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))

    def losses(params):
        out = nnx.merge(graph, params)(jnp.ones(3, jnp.bfloat16))
        return {"fit": out[0], "against": out[1]}, out

    balancer = Balancer(TERMS, combiner="pcgrad")
    grads, _, report = jax.jit(partial(balancer.grad, losses, has_aux=True))(
        params, balancer.init(), step=0
    )
    chex.assert_trees_all_equal_dtypes(grads, params)
    np.testing.assert_allclose(grads["bias"][...].astype(float), [1, 0.35], rtol=1e-2)
    assert report.aux[0] == report.raw["fit"]


def test_stacked_reports_keep_their_labels_and_their_check():
    balancer = Balancer(TERMS, combiner="protect_main")

    def step(state, number):
        return balancer.grad(losses_of, jnp.ones((3, 2)), state, X, step=number)[1:]

    _, reports = jax.lax.scan(step, balancer.init(), jnp.array([0, 1, -1]))
    np.testing.assert_allclose(reports.weights["against"], [0.7] * 3)
    np.testing.assert_allclose(
        reports.cosines["fit"]["against"], reports.projections["against"].cosine_before
    )
    with pytest.raises(ValueError, match="the step is negative"):
        reports.check()


def test_ramped_terms_share_one_solver():
    def solvers(count):
        terms = [
            LossTerm(f"t{i}", main=not i, schedule=Ramp(0, 9) if i else None) for i in range(count)
        ]
        balancer = Balancer(terms, combiner="upgrad")

        def step(x, number):
            def losses(x):
                return {term.name: x[i] ** 2 for i, term in enumerate(terms)}

            return balancer.grad(losses, x, balancer.init(), step=number)[0]

        return jax.jit(step).lower(jnp.ones(count), 3).as_text().count("stablehlo.while")

    assert solvers(6) == solvers(3) > 0


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    on_two_devices()
