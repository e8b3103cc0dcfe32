import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_impl.balance import Balancer, LossTerm, upgrad

TERMS = [LossTerm("fit", main=True), LossTerm("against", weight=0.7, scale=2.0), LossTerm("small")]
WEIGHTS = torch.tensor([1, 0.35, 1], dtype=torch.float64)


class Net(nn.Module):
    """Its second output is made from its first, and one head skips both, with a tied weight."""

    def __init__(self):
        super().__init__()
        self.low, self.high, self.head = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def trunk(self, x):
        low = self.low(x).tanh()
        return low, self.high(low).tanh()

    def heads(self, x, low, high, count=10):
        out = self.head(high)
        return {
            "fit": (out - 1).square().sum() / count,
            "against": (self.head(low + high) + 2).square().sum() / count,
            "small": (out * self.low(x)[:, :2]).sum() / count,
        }

    def forward(self, x, count=10):
        features = self.trunk(x)
        return self.heads(x, *features, count), features


def grads_of(model):
    grads = [param.grad for param in model.parameters()]
    model.zero_grad()
    return grads


@pytest.fixture
def model():
    return Net().double()


@pytest.fixture
def x():
    return torch.randn(10, 3, dtype=torch.float64)


def test_the_trunk_gets_the_combination_and_every_other_path_the_weighted_sum(model, x):
    features = model.trunk(x)
    cut = [feature.detach().requires_grad_() for feature in features]
    losses = WEIGHTS * torch.stack(list(model.heads(x, *cut).values()))
    rows = [
        torch.autograd.grad(loss, cut, retain_graph=True, materialize_grads=True) for loss in losses
    ]
    rows = torch.stack([torch.cat(row).flatten() for row in rows])
    assert (rows @ rows.T).min() < 0
    (losses.sum() + torch.cat(features).flatten() @ (upgrad(rows @ rows.T) @ rows)).backward()
    expected = grads_of(model)
    losses, features = model(x)
    balancer = Balancer(TERMS, combiner="upgrad")
    seen = balancer.inspect(losses, model, step=0, features=features)
    report = balancer.backward(losses, model, step=0, features={"a": features[0], "b": features[1]})
    assert_close(grads_of(model), expected, atol=1e-12, rtol=0)
    assert list(report.grad_norms.values()) == pytest.approx(
        (rows.norm(dim=1) / WEIGHTS.new_tensor([1, 0.7, 1])).tolist()
    )
    assert seen == report


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_trunk_is_differentiated_once(checkpointed):
    trunk, heads, visits = nn.Linear(3, 3), nn.Linear(3, 3), []
    inner = trunk(torch.randn(4, 3))
    inner.register_hook(visits.append)
    hidden = checkpoint(torch.sin, inner, use_reentrant=False) if checkpointed else inner.sin()
    losses = dict(zip((term.name for term in TERMS), heads(hidden).sum(0), strict=True))
    Balancer(TERMS, combiner="pcgrad").backward(losses, [trunk, heads], step=0, features=hidden)
    assert len(visits) == 1


@pytest.mark.parametrize(
    "method", [("annealing", "config"), ("relobralo", "sum"), ("gradnorm", "sum")]
)
def test_micro_batches_count_as_one_long_vector(model, x, method):
    whole, split = (Balancer(TERMS, *method) for _ in range(2))
    for step in 0, 10:
        losses, features = model(x * (step + 1))
        expected = whole.backward(losses, model, step=step, features=features), grads_of(model)
        for index, part in enumerate((x * (step + 1)).split([3, 0, 7])):
            losses, features = model(part)
            report = split.backward(losses, model, step=step, features=features, last=index == 2)
        assert_close(grads_of(model), expected[1], atol=1e-12, rtol=0)
        assert report.weights == pytest.approx(expected[0].weights)


def test_a_scaler_gets_scaled_gradients_and_sees_an_overflow(x):
    model, balancer = Net(), Balancer(TERMS, "gradient_statistics", "pcgrad")

    def backward(scale):
        with torch.autocast("cpu", torch.float16, enabled=scale > 1):
            features = model.trunk(x.float())
        losses = model.heads(x.float(), *(feature.float() for feature in features))
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        balancer.backward(losses, model, step=0, features=features, scaler=scaler)
        return torch.cat([grad.flatten() for grad in grads_of(model)]) / scale

    assert not backward(2.0**30).isfinite().all()
    assert balancer.state_dict()["calls"] == 0
    assert_close(backward(256.0), backward(1.0), atol=2e-2, rtol=0)


def test_mistakes_are_named_and_change_nothing(model, x):
    balancer = Balancer(TERMS, combiner="pcgrad")
    losses, features = model(x)
    spoiled = losses | {"small": (0 * model.head.bias).sqrt().sum()}
    hooked = model.low(x)
    hooked.register_hook(torch.neg)
    for given, options, message in [
        (losses, {"features": model.trunk(x)}, "no active loss depends on features"),
        (losses, {"features": features[0].detach()}, "if the trunk is frozen"),
        (losses, {"features": model.low}, "features holds a Linear"),
        (losses, {"features": features, "shared": model.low}, "both shared and features"),
        (losses, {"features": hooked}, "has a gradient hook"),
        (spoiled, {"features": features}, "gradient of 'small' is not finite"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            balancer.backward(given, model, step=0, **options)
    hidden = (0 * model.low(x)).sqrt()
    with pytest.raises(ValueError, match="derivative of the trunk"):
        balancer.backward(model.heads(x, hidden, hidden), model, step=0, features=hidden)
    assert (grads_of(model), balancer.state_dict()["calls"]) == ([None] * 6, 0)


def test_an_output_that_no_active_loss_uses_is_not_differentiated():
    used, idle = (torch.zeros(2, requires_grad=True) for _ in range(2))
    features = used * 2, idle.sqrt()
    losses = {"fit": features[0][0], "against": features[0][1]}
    Balancer(TERMS[:2], combiner="pcgrad").backward(losses, [used, idle], step=0, features=features)
    assert (used.grad.tolist(), idle.grad) == (pytest.approx([2, 0.7]), None)


def test_lbfgs_minimises_the_objective_of_the_held_weights():
    x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    balancer = Balancer(TERMS[:2], "gradient_statistics")
    optimizer = torch.optim.LBFGS([x], line_search_fn="strong_wolfe")

    def closure(update=False):
        optimizer.zero_grad()
        losses = {"fit": (x - 1).square().sum(), "against": 2 * (x + 4).square().sum()}
        return balancer.backward(losses, [x], step=0, update=update).total

    closure(update=True)  # which gives the second loss a weight of 0.7 / 4
    optimizer.step(closure)
    assert x.item() == pytest.approx((1 - 0.7) / (1 + 0.175))
