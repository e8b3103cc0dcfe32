import copy

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import parity
from jax_impl.optim import slab_adamw
from torch_impl.optim import SlabAdamW

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("error::UserWarning")]

X = np.random.default_rng(0).normal(size=(5, 4))


def original():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def port():
    options = {"rngs": nnx.Rngs(0), "param_dtype": float}
    return nnx.Sequential(nnx.Linear(4, 4, **options), jnp.tanh, nnx.Linear(4, 2, **options))


def train_in_torch(model, optimizer, steps):
    optimizer, scheduler = optimizer if isinstance(optimizer, tuple) else (optimizer, None)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.tensor(X)) - 1).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: ((model(X) - 1) ** 2).sum())(model))


def scheduled(optimizer):
    return optimizer, optim.lr_scheduler.StepLR(optimizer, 7, 0.5)


def halving(step):
    return 0.01 * 0.5 ** (step // 7).astype(float)


def matrices_decay(model):
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (1, 2)]
    return optim.AdamW(
        [{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], 0.01, fused=True
    )


def first_frozen(model):
    model[0].requires_grad_(False)
    return optim.Adam(model[2].parameters(), 0.01)


SLAB = {"warmup": {"bias": 30}, "lr_scales": {"bias": 2}}
PAIRS = {
    "AdamW": (
        lambda m: optim.AdamW(m.parameters(), 0.01),
        lambda _: optax.adamw(0.01, weight_decay=0.01),
    ),
    "Adam with L2, clipped": (
        lambda m: optim.Adam(m.parameters(), 0.01, weight_decay=0.1),
        lambda _: optax.chain(
            optax.zero_nans(),
            optax.clip_by_global_norm(1e3),
            optax.add_decayed_weights(0.1),
            optax.adam(0.01),
        ),
    ),
    "masked decay": (
        matrices_decay,
        lambda p: optax.adamw(
            0.01, weight_decay=0.01, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
        ),
    ),
    "Nesterov, scheduled": (
        lambda m: scheduled(optim.SGD(m.parameters(), 0.01, 0.9, nesterov=True)),
        lambda _: optax.sgd(halving, 0.9, True),
    ),
    "plain SGD": (lambda m: optim.SGD(m.parameters(), 0.01), lambda _: optax.sgd(0.01)),
    "injected": (
        lambda m: scheduled(optim.Adam(m.parameters(), 0.01)),
        lambda _: optax.inject_hyperparams(optax.adam)(halving),
    ),
    "frozen": (
        first_frozen,
        lambda _: optax.partition(
            {0: optax.set_to_zero(), 2: optax.adam(0.01)},
            lambda p: jax.tree.map_with_path(lambda path, _: path[1].key, p),
        ),
    ),
    "slab": (
        lambda m: SlabAdamW(m, 0.01, freeze={"0.bias": 30}, **SLAB),
        lambda p: slab_adamw(p, 0.01, freeze={"0.bias": 30}, **SLAB),
    ),
    "slab and stock": (
        lambda m: SlabAdamW(m, 0.01, weight_decay=0),
        lambda _: optax.adam(0.01),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_twenty_steps_on_each_side_in_turn_equal_sixty_on_one(name):
    in_torch, in_jax = PAIRS[name]
    expected, first, second, third = original(), original(), port(), original()
    train_in_torch(expected, in_torch(expected), 60)

    train_in_torch(first, optimizer := in_torch(first), 20)
    target = nnx.Optimizer(second, in_jax(nnx.state(second, nnx.Param)), wrt=nnx.Param)
    parity.copy_weights(first, second)
    allow = ["clipping"] * ("clipped" in name)
    assert parity.copy_optimizer_state(optimizer, target, first, second, allow=allow) is target
    for _ in range(20):
        nnx_step(second, target)
    optimizer = parity.copy_optimizer_state(target, in_torch(third), second, third, allow=allow)
    train_in_torch(parity.copy_weights(second, third), optimizer, 20)
    assert_close(third.state_dict(), expected.state_dict(), rtol=0, atol=1e-10)


class Layers(nn.Module):
    """Its fused matrix is split in the port, whose layers are stacked."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 8, dtype=torch.float64) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            gate, value = block(x).chunk(2, -1)
            x = gate.sigmoid() * value
        return x


def scanned(params, x):
    def block(x, p):
        return jax.nn.sigmoid(x @ p["g"] + p["b"][:4]) * (x @ p["v"] + p["b"][4:]), None

    return jax.lax.scan(block, x, params)[0]


def in_linen():
    module = linen.Sequential(
        [linen.Dense(4, param_dtype=float), jnp.tanh, linen.Dense(2, param_dtype=float)]
    )
    return module, module.init(jax.random.key(0), X)


def in_equinox():
    return equinox.nn.MLP(4, 2, 4, 1, jnp.tanh, key=jax.random.key(0))


# The original, the port, how to get its parameters, and how to call it with others.
KINDS = {
    "scanned": (
        Layers,
        lambda: (
            scanned,
            {"g": jnp.zeros((2, 4, 4)), "v": jnp.zeros((2, 4, 4)), "b": jnp.zeros((2, 8))},
        ),
        lambda model: model[1],
        lambda model, params: scanned(params, X),
    ),
    "linen": (
        original,
        in_linen,
        lambda m: m[1]["params"],
        lambda m, p: m[0].apply({"params": p}, X),
    ),
    "equinox": (
        original,
        in_equinox,
        lambda model: equinox.filter(model, equinox.is_array),
        lambda model, params: jax.vmap(equinox.combine(params, model))(X),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_moments_are_laid_out_as_the_weights_of_any_model_are(kind):
    make, make_port, params_of, call = KINDS[kind]
    model, tx, example = make(), optax.adam(0.01), X[0]
    train_in_torch(model, optimizer := optim.Adam(model.parameters(), 0.01), 3)
    other = parity.copy_weights(model, make_port(), example)
    params = params_of(other)
    moved = parity.copy_optimizer_state(optimizer, (tx, tx.init(params)), model, other, example)

    again = optim.Adam(model.parameters(), 0.01)
    parity.copy_optimizer_state(moved, again, other, model, example)
    assert_close(again.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)

    grads = jax.grad(lambda params: ((call(other, params) - 1) ** 2).sum())(params)
    stepped = optax.apply_updates(params, tx.update(grads, moved[1])[0])
    train_in_torch(model, optimizer, 1)
    np.testing.assert_allclose(call(other, stepped), model(torch.tensor(X)).detach(), atol=1e-12)


def adam(**options):
    return lambda model: optim.Adam(model.parameters(), 0.01, **options)


REFUSED = {
    "NAdam that keeps": (lambda m: optim.NAdam(m.parameters(), 0.01), optax.adam(0.01)),
    "Nesterov's momentum, as NAdam": (adam(), optax.nadam(0.01)),
    "max_exp_avg_sq": (adam(amsgrad=True), optax.adam(0.01)),
    "LBFGS": (lambda m: optim.LBFGS(m.parameters()), optax.sgd(0.01)),
    "ScaleByLionState": (adam(), optax.lion(0.01)),
    "MultiStepsState": (adam(), optax.MultiSteps(optax.adam(0.01), 2).gradient_transformation()),
    "as LAMB does": (adam(), optax.lamb(0.01, eps=1e-8)),
    "keeps a momentum": (adam(), optax.sgd(0.01, 0.9)),
    "weight decays differ": (lambda m: optim.AdamW(m.parameters(), 0.01), optax.adamw(0.01)),
    "decays differ in size, in kind": (adam(weight_decay=0.1), optax.adamw(0.01, weight_decay=0.1)),
    "compare betas": (adam(betas=(0.9, 0.9999)), optax.adam(0.01)),
    "compare eps": (adam(eps=1e-7), optax.adam(0.01)),
    "dampening": (lambda m: optim.SGD(m.parameters(), 0.01, 0.9, 0.1), optax.sgd(0.01, 0.9)),
    "learning rate is [0-9.]+ times": (adam(), optax.adam(0.0101)),
    "leaves it alone": (lambda m: optim.Adam(m[2].parameters(), 0.01), optax.adam(0.01)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_pair_that_would_step_differently_is_refused_both_ways_and_nothing_changes(message):
    (make, tx), model, other = REFUSED[message], original(), port()
    optimizer, target = make(model), nnx.Optimizer(other, tx, wrt=nnx.Param)
    if message != "LBFGS":
        train_in_torch(model, optimizer, 3)
    nnx_step(other, target) if message == "keeps a momentum" else None
    before = copy.deepcopy(optimizer.state_dict()["state"]), jax.tree.leaves(nnx.state(target))
    with pytest.raises(ValueError, match=message):
        parity.copy_optimizer_state(optimizer, target, model, other)
    with pytest.raises(ValueError, match=message):
        parity.copy_optimizer_state(target, optimizer, other, model)
    assert_close(optimizer.state_dict()["state"], before[0], rtol=0, atol=0)
    assert all(a is b for a, b in zip(jax.tree.leaves(nnx.state(target)), before[1], strict=True))


def test_counts_that_differ_need_an_optimizer_that_keeps_one_for_each_parameter():
    model, other = original(), port()
    train_in_torch(model, optimizer := adam()(model), 3)
    model[0].requires_grad_(False)
    train_in_torch(model, optimizer, 2)
    model[0].requires_grad_(True)
    params = nnx.state(other, nnx.Param)
    stock, slab = optax.adam(0.01), slab_adamw(params, 0.01, 0)
    with pytest.raises(ValueError, match="has had 3 updates and others 5"):
        parity.copy_optimizer_state(optimizer, (stock, stock.init(params)), model, other)
    _, state = parity.copy_optimizer_state(optimizer, (slab, slab.init(params)), model, other)
    assert {int(x.count) for group in state.moments.values() for x in group.values()} == {3, 5}


def test_weights_that_are_one_on_one_side_and_two_on_the_other_are_refused():
    tied = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    untied = copy.deepcopy(tied)
    tied[2].weight = tied[0].weight
    with pytest.raises(ValueError, match="tied in one model"):
        parity.copy_optimizer_state(adam()(tied), adam()(untied), tied, untied)


def test_an_optimizer_of_another_model_or_kind_is_named():
    model, other, tx = original(), port(), optax.adam(0.01)
    with pytest.raises(ValueError, match="source_optimizer holds a tensor"):
        parity.copy_optimizer_state(adam()(original()), None, model, other)
    with pytest.raises(ValueError, match="target_optimizer holds an array 'w'"):
        parity.copy_optimizer_state(adam()(model), (tx, tx.init({"w": jnp.ones(2)})), model, other)
    with pytest.raises(TypeError, match=r"optax's \(tx, state\)"):
        parity.copy_optimizer_state(adam()(model), tx, model, other)


def test_the_moments_of_16_bit_weights_keep_their_higher_precision():
    model = original().bfloat16()
    other = jax.tree.map(lambda x: x.astype(jnp.bfloat16), port())
    optimizer, again = SlabAdamW(model), SlabAdamW(model)
    model(torch.tensor(X).bfloat16()).sum().backward()
    optimizer.step()
    tx = slab_adamw(params := nnx.state(other, nnx.Param))
    moved = parity.copy_optimizer_state(optimizer, (tx, tx.init(params)), model, other)
    parity.copy_optimizer_state(moved, again, other, model)
    assert_close(again.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def to_optax(optimizer, model, tx, **options):
    other = port()
    target = nnx.Optimizer(other, tx, wrt=nnx.Param)
    return parity.copy_optimizer_state(optimizer, target, model, other, **options)


@pytest.mark.slow
def test_what_the_next_step_cannot_show_is_probed_later():
    model = original()
    adamw = optim.AdamW(model.parameters(), 0.01)
    warming = adamw, optim.lr_scheduler.LambdaLR(adamw, lambda step: min(step / 20, 1))
    with pytest.raises(ValueError, match="weight decays differ"):
        to_optax(warming, model, optax.adamw(optax.linear_schedule(0, 0.01, 20)))
    with pytest.raises(ValueError, match="has a learning rate of 0"):
        to_optax(adamw, model, optax.adamw(optax.linear_schedule(0, 0.01, 20)))
    with pytest.raises(ValueError, match="schedules differ at step 21"):
        to_optax(warming, model, optax.adamw(optax.linear_schedule(0, 0.02, 40), weight_decay=0.01))
    with pytest.raises(ValueError, match="schedules differ"):
        to_optax(optim.SGD(model.parameters(), 0.01), model, optax.sgd(halving))


@pytest.mark.slow
def test_a_scheduler_that_is_behind_does_not_set_the_step_and_an_unused_layer_may_stay():
    model = original()
    model[0].requires_grad_(False)
    train_in_torch(model, optimizer := adam()(model), 5)
    model[0].requires_grad_(True)
    chained = optim.lr_scheduler.ChainedScheduler([optim.lr_scheduler.StepLR(optimizer, 50)])
    for given in scheduled(optimizer), (optimizer, chained):
        moved = to_optax(given, model, optax.adam(halving), allow=["schedule"])
        assert moved.opt_state[1].count[...] == 5
    with pytest.raises(ValueError, match="once in an epoch"):
        to_optax((optimizer, lr_scheduler.StepLR(optimizer, 50, 1.0)), model, optax.adam(0.01))


def test_an_uninitialized_momentum_stays_uninitialized():
    models = original(), original()
    optimizers = [optim.SGD(model.parameters(), 0.01, 0.9, dampening=0.9) for model in models]
    parity.copy_optimizer_state(*optimizers, *models)
    for pair in zip(models, optimizers, strict=True):
        train_in_torch(*pair, 1)
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def with_scheduler(build, steps=2):
    model = nn.Linear(4, 2, bias=False).double()
    optimizer = optim.SGD(model.parameters(), 0.01)
    train_in_torch(model, pair := (optimizer, build(optimizer)), steps)
    return pair, model


def optax_sgd(schedule):
    other = nnx.Linear(4, 2, use_bias=False, param_dtype=float, rngs=nnx.Rngs(0))
    return nnx.Optimizer(other, optax.sgd(schedule), wrt=nnx.Param), other


def move(source, target, **options):
    parity.copy_optimizer_state(source[0], target[0], source[1], target[1], **options)


def warmup_cosine(optimizer):
    parts = (
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 5),
        lr_scheduler.CosineAnnealingLR(optimizer, 25),
    )
    return lr_scheduler.SequentialLR(optimizer, list(parts), [5])


def optax_warmup_cosine(steps):
    return optax.warmup_cosine_decay_schedule(0.001, 0.01, 5, steps)


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.CosineAnnealingLR(optimizer, 30)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "schedule", "message"),
    [
        (lambda o: lr_scheduler.StepLR(o, 5, 0.1), 0.01, "at step 5: .* is 10 times"),
        (lambda o: lr_scheduler.StepLR(o, 9000, 0.5), 0.01, "at step 9000: .* is 2 times"),
        (lambda o: lr_scheduler.MultiStepLR(o, [120_000]), 0.01, "at step 120000"),
        (
            lambda o: lr_scheduler.MultiStepLR(o, [200]),
            optax.piecewise_constant_schedule(0.01, {201: 0.1}),
            "at step 200",
        ),
        (lambda o: None, lambda step: jnp.where(step == 777, 0.02, 0.01), "at step 777"),
        (warmup_cosine, optax_warmup_cosine(25), "at step 6"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 + (t == 777)), 0.01, "at step 777"),
    ],
)
def test_any_scheduler_is_compared_at_later_steps(build, schedule, message):
    with pytest.raises(ValueError, match=message):
        move(with_scheduler(build), optax_sgd(schedule))
    move(with_scheduler(build), optax_sgd(schedule), allow=["schedule"])
    move(with_scheduler(build), optax_sgd(schedule), total_steps=5)


def test_a_function_that_groups_share_is_called_once_for_each_later_step():
    calls = []

    def scheduled(model):
        optimizer = optim.SGD([{"params": [x]} for x in model.parameters()], 0.01)
        return optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: calls.append(step) or 1)

    model, other = original(), original()
    parity.copy_optimizer_state(scheduled(model), scheduled(other), model, other, total_steps=1000)
    assert calls.count(777) == 2


def test_clipping_on_one_side_must_be_allowed():
    model, tx = original(), optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    with pytest.raises(ValueError, match="only one clips"):
        to_optax(optim.Adam(model.parameters(), 0.01), model, tx)
    to_optax(optim.Adam(model.parameters(), 0.01), model, tx, allow=["clipping"])
    with pytest.raises(ValueError, match="allow is 'clipping'"):
        to_optax(optim.Adam(model.parameters(), 0.01), model, tx, allow="clipping")


def test_a_train_state_is_returned_with_the_moments_and_the_step():
    model, dense = nn.Linear(4, 2).double(), linen.Dense(2, param_dtype=float)
    train_in_torch(model, optimizer := optim.Adam(model.parameters(), 0.01), 3)
    variables = dense.init(jax.random.key(0), X)
    state = TrainState.create(apply_fn=dense.apply, params=variables["params"], tx=optax.adam(0.01))
    moved = parity.copy_optimizer_state(optimizer, state, model, (dense, variables))
    assert moved.step == 3
    np.testing.assert_array_equal(
        moved.opt_state[0].mu["bias"], optimizer.state[model.bias]["exp_avg"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "schedule"),
    [
        (warmup_cosine, optax_warmup_cosine(30)),
        (
            lambda o: transformers.get_cosine_schedule_with_warmup(o, 0, 30),
            optax.cosine_decay_schedule(0.01, 30),
        ),
        (chained, optax.cosine_decay_schedule(0.01, 30)),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.999), optax.exponential_decay(0.01, 1, 0.999)),
        (lambda o: lr_scheduler.LambdaLR(o, ([1.0] * 30).__getitem__), lambda _: 0.01),
    ],
)
@pytest.mark.parametrize("steps", [2, 7])
def test_equal_schedules_are_accepted_whatever_follows_their_end(build, schedule, steps):
    move(with_scheduler(build, steps), in_jax := optax_sgd(schedule))
    move(in_jax, with_scheduler(build, 0))


@pytest.mark.parametrize("steps", [2, 30])
def test_a_one_cycle_scheduler_is_not_stepped_past_its_end(steps):
    def build(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.01, 30, cycle_momentum=False)

    move(with_scheduler(build, steps), with_scheduler(build, 0))


def test_only_a_missing_scheduler_is_asked_for():
    pair, model = with_scheduler(warmup_cosine, 7)
    with pytest.raises(ValueError, match="Compare the learning rates and their schedules"):
        move((pair, model), optax_sgd(optax_warmup_cosine(25)))
    with pytest.raises(ValueError, match=r"as \(optimizer, scheduler\)"):
        move((pair[0], model), optax_sgd(0.01))


def test_a_run_can_be_moved_at_the_end_of_its_cosine():
    source = with_scheduler(lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.001), 30)
    move(source, optax_sgd(optax.cosine_decay_schedule(0.01, 30, 0.1)))
