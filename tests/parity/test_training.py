"""Whole training loops: right pairs agree, and each kind of mistake gets its step, weights and cause."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn import functional

import parity

RNG = np.random.default_rng(0)
BATCHES = [
    {"x": RNG.normal(size=(8, 4)).astype("f4"), "y": RNG.integers(3, size=8)} for _ in range(5)
]
EVERY = {"0.weight", "0.bias", "2.weight", "2.bias"}


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *(middle or [nn.Tanh()]), nn.Linear(6, 3))


def loss_of(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["y"])


def torch_loop(model, batches, *, groups=None, loss=loss_of, rate=lambda step: 1, clip=None):
    parameters = groups(model) if groups else model.parameters()
    optimizer = torch.optim.AdamW(parameters, 0.01, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for batch in batches:
        model.zero_grad()
        loss(model, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
        yield model


def against_itself(model=None, batches=BATCHES, accept=None, **changes):
    model, loops = model or mlp(), (torch_loop, partial(torch_loop, **changes))
    return parity.compare_training(
        model, model, batches[0]["x"], loops=loops, batches=batches, accept=accept
    )


def summary(report):
    return report.first_step, report.findings[0].cause, {one.where for one in report.findings}


def test_a_loop_agrees_with_itself_and_leaves_the_model_alone():
    model = mlp()
    model.table = torch.ones(3)  # a plain tensor is copied with it
    report = against_itself(model)
    assert (report.verdict, len(report.steps)) == ("agree", len(BATCHES))
    assert torch.equal(model[0].weight, mlp()[0].weight)


def test_numpys_float64_batches_suit_a_float32_model():
    assert against_itself(batches=[one | {"x": one["x"].astype(float)} for one in BATCHES]).ok


def test_decay_of_some_weights():
    def groups(model):
        biases = {"params": [model[0].bias, model[2].bias], "weight_decay": 0.1}
        return [biases, {"params": [model[0].weight, model[2].weight]}]

    report = against_itself(groups=groups)
    assert summary(report) == (1, "weight_decay", {"0.bias", "2.bias"})
    assert "(second) decays" in report.hints[0]
    assert against_itself(groups=groups, accept=parity.Accept(rtol=0.5)).ok


def test_a_factor_on_the_gradients_shows_under_adam():
    report = against_itself(loss=lambda model, batch: 8 * loss_of(model, batch))
    assert summary(report) == (1, "gradient_scale", EVERY)
    assert "were 8 times" in report.hints[0]


def test_clipping_on_one_side():
    assert summary(against_itself(clip=0.01))[:2] == (1, "gradient_scale")


def test_clipping_that_only_larger_gradients_reach():
    report = against_itself(clip=1)
    assert report.verdict == "differ"
    assert report.notes[0].startswith("The loops agree from the model's own weights")


def test_a_schedule_that_parts_later():
    report = against_itself(rate=lambda step: 0.5 if step >= 3 else 1)
    assert summary(report) == (4, "learning_rate", EVERY)
    assert "0.5 times" in report.hints[0]


def test_a_weight_that_the_optimizer_lacks():
    report = against_itself(groups=lambda model: list(model.parameters())[:-1])
    assert summary(report) == (1, "frozen", {"2.bias"})


def test_a_mean_of_microbatches_means_shows_at_the_first_ragged_batch():
    def halves(model, batch):
        parts = [{name: x[at : at + 4] for name, x in batch.items()} for at in (0, 4)]
        return sum(loss_of(model, part) for part in parts) / 2

    ragged = BATCHES[2] | {"y": np.array([-100, -100, 0, 1, 2, 0, 1, 2])}
    assert against_itself(loss=halves).ok
    report = against_itself(batches=[*BATCHES[:2], ragged], loss=halves)
    assert summary(report) == (3, "gradient", EVERY)


class Attach(torch.autograd.Function):
    forward = staticmethod(lambda ctx, value, extra: value.clone())
    backward = staticmethod(lambda ctx, upstream: (upstream, upstream.new_ones(())))


class Mixture(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.router, self.experts = style, nn.Linear(4, 3), nn.Linear(4, 9)

    def forward(self, x):
        share = self.router(x).softmax(-1)
        balance = 0.01 * share.mean(0).square().sum()
        attached = Attach.apply(share, balance)
        share = attached if self.style == "attached" else share
        self.extra = [balance] * (self.style == "returned")
        return (self.experts(x).view(-1, 3, 3) * share[..., None]).sum(1)


def test_an_auxiliary_loss_that_never_arrives():
    loop = partial(torch_loop, loss=lambda model, batch: loss_of(model, batch) + sum(model.extra))
    compare = partial(parity.compare_training, loops=(loop, loop), batches=BATCHES)
    assert compare(Mixture("returned"), Mixture("attached"), BATCHES[0]["x"]).ok
    report = compare(Mixture("returned"), Mixture("dropped"), BATCHES[0]["x"])
    assert summary(report) == (1, "gradient", {"router.weight", "router.bias"})


def test_a_fault_in_the_model_gets_its_origin():
    models = mlp(nn.GELU()), mlp(nn.GELU("tanh"))
    loops = torch_loop, torch_loop
    report = parity.compare_training(*models, BATCHES[0]["x"], loops=loops, batches=BATCHES)
    assert (report.first_step, report.first_divergence) == (1, "1")


def test_running_statistics_are_compared():
    models = mlp(nn.BatchNorm1d(6)), mlp(nn.BatchNorm1d(6, momentum=0.2))
    loops = torch_loop, torch_loop
    report = parity.compare_training(*models, BATCHES[0]["x"], loops=loops, batches=BATCHES)
    assert summary(report) == (1, "buffer", {"1.running_mean", "1.running_var"})


def test_weights_in_16_bits_lose_their_updates():
    def loss(model, batch):
        return model(batch["x"].to(model[0].weight.dtype)).float().square().mean()

    loop = partial(torch_loop, loss=loss, rate=lambda step: 2.5e-3)
    models, x = (mlp(), mlp().bfloat16()), BATCHES[0]["x"]
    report = parity.compare_training(*models, x, loops=(loop, loop), batches=BATCHES)
    assert (report.verdict, report.findings[0].cause) == ("precision", "lost_updates")


def test_randomness_exceptions_and_lengths_are_findings():
    noisy = against_itself(loss=lambda model, batch: loss_of(model, batch) * torch.rand(()))
    assert noisy.findings[0].kind == "nondeterministic"
    assert (
        "ZeroDivisionError" in against_itself(rate=lambda step: 1 // (step < 2)).findings[0].message
    )
    loops = torch_loop, lambda model, batches: torch_loop(model, batches[:2])
    report = parity.compare_training(mlp(), mlp(), BATCHES[0]["x"], loops=loops, batches=BATCHES)
    assert (report.first_step, report.findings[0].kind) == (3, "structure")


def test_loops_that_train_nothing_do_not_agree():
    loops = [partial(torch_loop, rate=lambda step: 0)] * 2
    report = parity.compare_training(mlp(), mlp(), BATCHES[0]["x"], loops=loops, batches=BATCHES)
    assert report.verdict == "inconclusive"
    with pytest.raises(ValueError, match="yield nothing"):
        parity.compare_training(mlp(), mlp(), BATCHES[0]["x"], loops=loops, batches=[])


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def nnx_mlp(seed=0, middle=jnp.tanh):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), middle, nnx.Linear(6, 3, rngs=rngs))


def nnx_loop(model, batches, factor=1):
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        gradients = nnx.grad(lambda m: factor * cross_entropy(m(batch["x"]), batch["y"]))(model)
        optimizer.update(model, gradients)

    for batch in batches:
        step(model, optimizer, batch)
        yield model


@pytest.mark.slow
def test_dropout_is_replaced_and_either_side_may_be_the_original():
    models = nnx_mlp(middle=nnx.Dropout(0.2, rngs=nnx.Rngs(1))), mlp(nn.Dropout(0.2))
    loops = nnx_loop, torch_loop
    assert parity.compare_training(*models, BATCHES[0]["x"], loops=loops, batches=BATCHES).ok


@pytest.mark.slow
def test_a_linen_module():
    def loop(port, batches):
        module, variables = port
        state = (tx := optax.adam(0.01)).init(variables)
        for batch in batches:
            gradient = jax.grad(lambda v, x, y: cross_entropy(module.apply(v, x), y))
            updates, state = tx.update(gradient(variables, batch["x"], batch["y"]), state)
            yield module, (variables := optax.apply_updates(variables, updates))

    module, x = linen.Sequential([linen.Dense(6), jnp.tanh, linen.Dense(3)]), BATCHES[0]["x"]
    port = module, module.init(jax.random.key(0), x)
    assert parity.compare_training(mlp(), port, x, loops=(torch_loop, loop), batches=BATCHES[:2]).ok


def batches_of(seed, steps=50):
    rng = np.random.default_rng(seed)
    return [
        {"x": rng.normal(size=(8, 4)).astype("f4"), "y": rng.integers(3, size=8)}
        for _ in range(steps)
    ]


def equinox_loop(model, batches):
    state = (tx := optax.adam(0.01)).init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state, batch):
        gradient = eqx.filter_grad(lambda m: cross_entropy(jax.vmap(m)(batch["x"]), batch["y"]))
        updates, state = tx.update(gradient(model), state)
        return eqx.apply_updates(model, updates), state

    for batch in batches:
        model, state = step(model, state, batch)
        yield model


def nnx_against_equinox(seed, first=nnx_loop):
    port, batches = eqx.nn.MLP(4, 3, 6, 1, jnp.tanh, key=jax.random.key(0)), batches_of(seed)
    calls = None, lambda model, x: jax.vmap(model)(x)
    loops = first, equinox_loop
    return parity.compare_training(
        nnx_mlp(seed), port, batches[0]["x"], loops=loops, batches=batches, calls=calls
    )


def batch_norm(seed):
    def forward(params, x, training=False):
        x = x @ params["0.weight"].T + params["0.bias"]
        kept = params["1.running_mean"], params["1.running_var"]
        mean, variance = (x.mean(0), x.var(0)) if training else kept
        y = (x - mean) / jnp.sqrt(variance + 1e-5) * params["1.weight"] + params["1.bias"]
        statistics = {
            "1.running_mean": 0.9 * kept[0] + 0.1 * mean,
            "1.running_var": 0.9 * kept[1] + 0.1 * x.var(0, ddof=1),
        }
        return jax.nn.relu(y) @ params["3.weight"].T + params["3.bias"], statistics

    def in_jax(port, batches):
        apply, params = port
        state = (tx := optax.sgd(0.1, 0.9)).init(params)

        def loss(params, batch):
            logits, statistics = forward(params, batch["x"], training=True)
            return cross_entropy(logits, batch["y"]), statistics

        @jax.jit
        def step(params, state, batch):
            gradients, statistics = jax.grad(loss, has_aux=True)(params, batch)
            updates, state = tx.update(gradients, state)
            return optax.apply_updates(params, updates) | statistics, state

        for batch in batches:
            params, state = step(params, state, batch)
            yield apply, params

    def in_torch(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            yield model

    model, batches = mlp(nn.BatchNorm1d(6), nn.ReLU()), batches_of(seed)
    params = {n: jnp.zeros(x.shape) for n, x in model.state_dict().items() if x.ndim}
    port = lambda params, x: forward(params, x)[0], params
    loops = in_torch, in_jax
    return parity.compare_training(model, port, batches[0]["x"], loops=loops, batches=batches)


@pytest.mark.parametrize("pair", [batch_norm, nnx_against_equinox])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_right_pairs_agree_over_50_steps(pair, seed):
    pair(seed).raise_if_failed()


@pytest.mark.slow
def test_the_factor_is_found_between_two_jax_loops():
    report = nnx_against_equinox(0, partial(nnx_loop, factor=4))
    assert "were 0.25 times" in report.hints[0]


@pytest.mark.slow
def test_gpt2_against_a_scanned_port():
    from tests.helpers import gpt2_training

    gpt2_training.compare(0, 50).raise_if_failed()
    report = gpt2_training.compare(0, 2, decays=lambda _, x: x.ndim > 1)
    gains = {f"transformer.h.{layer}.ln_{at}.weight" for layer in (0, 1) for at in (1, 2)}
    assert summary(report) == (1, "weight_decay", gains)
