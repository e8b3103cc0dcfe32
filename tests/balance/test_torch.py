import copy

import jax.numpy as jnp
import pytest
import torch
from torch import nn

from torch_impl.balance import WEIGHTINGS, Balancer, LossTerm, Ramp

TERMS = [LossTerm("fit", main=True), LossTerm("against", weight=0.7, scale=2.0)]
ROUTES = [("fixed", "sum"), ("gradient_statistics", "upgrad")]


def make_model(dtype=torch.float64):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def losses_of(model, x, count=None):
    out, count = model(x), count or len(x)
    return {
        "fit": (out - 1).square().sum() / count,
        "against": (out[:, 0] + 2).square().sum() / count,
    }


def grads_of(model):
    return torch.cat([param.grad.flatten() for param in model.parameters()])


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("combiner", ["sum", "pcgrad"])
def test_four_micro_batches_give_the_whole_batchs_gradient(weighting, combiner):
    model = make_model()
    whole, split = (Balancer(TERMS, weighting, combiner) for _ in range(2))
    for step, x in enumerate(torch.randn(3, 10, 3, dtype=torch.float64)):
        model.zero_grad()
        report = whole.backward(losses_of(model, x), model, step=step)
        expected = grads_of(model)
        model.zero_grad()
        for index, part in enumerate(x.split(3)):
            found = split.backward(losses_of(model, part, 10), model, step=step, last=index == 3)
        torch.testing.assert_close(grads_of(model), expected, rtol=0, atol=1e-12)
        assert found.weights == pytest.approx(report.weights)


def test_an_unfinished_step_is_not_mixed_into_the_next():
    model = make_model()
    balancer = Balancer(TERMS)
    x = torch.randn(4, 3).double()
    assert balancer.backward(losses_of(model, x), model, step=0, last=False) is None
    with pytest.raises(ValueError, match="step 0 still has micro-batches"):
        balancer.backward(losses_of(model, x), model, step=1)
    balancer.discard()
    losses = losses_of(model, x)
    assert balancer.backward(losses, model, step=0).raw["fit"] == losses["fit"].item()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good, _: good | {"agianst": 1.0}, "'agianst' is none of the terms.*'against'"),
        (lambda good, _: {"fit": good["fit"]}, "lack 'against'"),
        (lambda good, _: good | {"against": good["fit"].expand(2)}, r"'against' has shape \[2\]"),
        (lambda good, _: good | {"against": good["fit"] / 0}, "loss of 'against' is not finite"),
        (lambda good, _: good | {"fit": float("nan")}, "loss of 'fit' is not finite"),
        (lambda good, p: good | {"against": (0 * p).sqrt().sum()}, "gradient of 'against' is not"),
    ],
)
def test_an_error_names_the_term_and_changes_nothing(route, spoil, message):
    model = make_model()
    balancer = Balancer(TERMS, *route)
    x = torch.randn(4, 3).double()
    balancer.backward(losses_of(model, x), model, step=0)
    grads, state = grads_of(model), balancer.state_dict()
    with pytest.raises(ValueError, match=message):
        balancer.backward(spoil(losses_of(model, x), model[0].bias), model, step=1)
    assert torch.equal(grads_of(model), grads)
    assert balancer.state_dict() == state


@pytest.mark.parametrize("route", ROUTES)
def test_it_adds_into_grad_and_leaves_unreached_parameters_alone(route):
    used, unused, late = (torch.ones(2, requires_grad=True) for _ in range(3))
    used.grad = torch.full((2,), 10.0)
    terms = [*TERMS, LossTerm("late", schedule=Ramp(start=5))]
    losses = {"fit": used.sum(), "against": torch.tensor(3.0), "late": late.sum()}
    Balancer(terms, *route).backward(losses, [used, unused, late], step=0)
    assert used.grad.tolist() == [11 if route[1] == "sum" else 10.5] * 2
    assert unused.grad is late.grad is None


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("mistake", ["detached", "another model"])
def test_it_warns_when_no_loss_reaches_the_model(route, mistake):
    x, other = (torch.ones(2, requires_grad=True) for _ in range(2))
    loss = x.sum().detach() if mistake == "detached" else other.sum()
    with pytest.warns(UserWarning, match="no active loss depends") as caught:
        Balancer(TERMS, *route).backward({term.name: loss for term in TERMS}, [x], step=0)
    assert caught[0].filename == __file__
    assert x.grad is other.grad is None


def test_parameters_that_are_not_shared_get_the_weighted_sum():
    head = torch.zeros(1, requires_grad=True)
    trunk = torch.zeros(2, requires_grad=True)
    losses = {"a": trunk[0] + 100 * head[0], "b": trunk[1] - trunk[0] + head[0]}
    balancer = Balancer(
        [LossTerm("a", main=True), LossTerm("b", weight=2)], combiner="protect_main"
    )
    report = balancer.backward(losses, [head, trunk], step=0, shared=[trunk])
    assert (trunk.grad.tolist(), head.grad.item(), report.grad_norms["a"]) == ([1, 2], 102, 1)


def test_each_loss_is_differentiated_through_its_own_graph_once():
    x, visits = torch.ones(2, requires_grad=True), []
    parts = {term.name: x * 2 for term in TERMS}
    for name, part in parts.items():
        part.register_hook(lambda _, name=name: visits.append(name))
    Balancer(TERMS, combiner="mgda").backward({k: v.sum() for k, v in parts.items()}, x, step=0)
    assert visits == ["fit", "against"]


def test_inspect_gives_the_next_report_and_changes_nothing():
    model = make_model()
    balancer = Balancer(TERMS, "annealing", "protect_main")
    losses = losses_of(model, torch.randn(4, 3).double())
    state = balancer.state_dict()
    report = balancer.inspect(losses, model, step=0)
    assert (model[0].weight.grad, balancer.state_dict()) == (None, state)
    assert report == balancer.backward(losses, model, step=0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_scaler_gets_scaled_gradients_and_sees_an_overflow(route):
    model, x = make_model(torch.float32), torch.randn(16, 3)
    plain = Balancer(TERMS, *route).backward(losses_of(model, x), model, step=0, diagnostics=True)
    expected = grads_of(model)
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    balancer = Balancer(TERMS, *route)

    def scaled_backward(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            losses = losses_of(lambda x: model(x).float(), x)
            return scaler, balancer.backward(losses, model, step=0, scaler=scaler, diagnostics=True)

    scaler, skipped = scaled_backward(2.0**30)
    assert skipped.total == pytest.approx(skipped.raw["fit"] + 0.35 * skipped.raw["against"])
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(model.state_dict(), before)
    assert (scaler.get_scale(), balancer.state_dict()["calls"]) == (2.0**29, 0)
    _, report = scaled_backward(256.0)
    torch.testing.assert_close(grads_of(model) / 256, expected, atol=5e-3, rtol=0)
    assert report.grad_norms == pytest.approx(plain.grad_norms, rel=5e-3)


def test_bfloat16_and_sparse_gradients_work():
    table = nn.Embedding(4, 2, sparse=True)
    vector = torch.ones(2, dtype=torch.bfloat16).requires_grad_()
    losses = {"fit": table(torch.tensor([1, 1])).sum(), "against": vector.sum()}
    Balancer(TERMS, combiner="pcgrad").backward(losses, [table, vector], step=0)
    assert table.weight.grad[:, 0].tolist() == [0, 2, 0, 0]
    torch.testing.assert_close(vector.grad, torch.full_like(vector, 0.35))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_compiled_model_gives_the_same_gradient(route):
    model, x = make_model(), torch.randn(4, 3).double()
    Balancer(TERMS, *route).backward(losses_of(model, x), model, step=0)
    expected = grads_of(model)
    model.zero_grad()
    with torch._functorch.config.patch(donated_buffer=False):
        compiled = torch.compile(model, backend="aot_eager")
        Balancer(TERMS, *route).backward(losses_of(compiled, x), compiled, step=0)
    torch.testing.assert_close(grads_of(model), expected)


def test_shared_may_not_change_within_a_step():
    params = [torch.ones(2, requires_grad=True) for _ in range(2)]
    balancer = Balancer(TERMS)
    losses = {"fit": params[0].sum(), "against": params[1].sum()}
    balancer.backward(losses, params, step=0, last=False)
    with pytest.raises(ValueError, match="shared differs"):
        balancer.backward(losses, params, step=0, shared=params[1])


def test_a_weighting_that_draws_at_random_is_asked_once():
    x = torch.zeros(2, requires_grad=True)
    balancer = Balancer([LossTerm("a"), LossTerm("b")], lambda _: torch.rand(2))
    report = balancer.backward({"a": x[0], "b": x[1]}, [x], step=0)
    assert x.grad.tolist() == pytest.approx(list(report.weights.values()))


def test_a_loss_from_jax_is_named():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="'against' is a JAX array"):
        Balancer(TERMS).backward({"fit": x.sum(), "against": jnp.ones(())}, [x], step=0)


def test_a_reentrant_checkpoint_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    hidden = torch.utils.checkpoint.checkpoint(
        model[0], torch.ones(2, requires_grad=True), use_reentrant=True
    )
    with pytest.raises(ValueError, match="use_reentrant=False"):
        Balancer([LossTerm("a", main=True)]).backward({"a": model[1](hidden).sum()}, model, step=0)


def test_a_parameter_that_only_a_loss_uses_is_named_unless_it_is_left_out():
    model, viscosity = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.tensor(3.0))

    def backward(trained, **options):
        loss = model(torch.ones(2)).sum() + viscosity**2
        Balancer([LossTerm("physics")]).backward({"physics": loss}, trained, step=0, **options)

    with pytest.raises(ValueError, match="'physics' depends on the parameter viscosity"):
        backward(model)
    backward(model, leave_out=viscosity)
    assert viscosity.grad is None
    backward([model, viscosity])
    assert viscosity.grad == 6
