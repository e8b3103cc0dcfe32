import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from torch_impl.optim import SlabAdamW


def make_model():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).double()
    model.late, model.left_out = (nn.Parameter(torch.ones(4).double()) for _ in range(2))
    model.layers[1].linear2.weight = model.layers[0].linear2.weight
    model.layers[0].norm1.bias.requires_grad_(False)
    return model


def make_adamw(model):
    """Its groups cut through ours, and it decays norms."""
    named = {name: x for name, x in model.named_parameters() if name != "left_out"}
    own = [named.pop("layers.0.linear1.weight"), named.pop("layers.1.norm2.bias")]
    groups = [
        {"params": own, "lr": 0.03, "betas": (0.8, 0.9), "eps": 1e-3},
        {"params": named.values()},
    ]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.2)


SCHEDULERS = {
    "one rule a group": lambda adamw: schedules.LambdaLR(
        adamw, [lambda i: 0.9**i, lambda i: 0.8**i]
    ),
    "decays at the switch": lambda adamw: schedules.StepLR(adamw, 5, 0.5),
    "moves the momentum": lambda adamw: schedules.OneCycleLR(adamw, [0.03, 0.01], total_steps=13),
    "in parts": lambda adamw: schedules.SequentialLR(
        adamw, [schedules.LinearLR(adamw), schedules.CosineAnnealingLR(adamw, 9)], [3]
    ),
}


def train(model, optimizer, scheduler, steps):
    for step in steps:
        x = torch.arange(step, step + 12).double().view(1, 3, 4).sin() + model.left_out
        model.layers[0].norm1.bias.requires_grad_(step > 7)
        optimizer.zero_grad()
        model(x * model.late if step > 2 else x).sin().sum().backward()
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("switch", [2, 5])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_it_goes_on_as_adamw_would_have(switch, schedule):
    model = make_model()
    plain = copy.deepcopy(model)
    throughout, adamw = make_adamw(plain), make_adamw(model)
    train(plain, throughout, SCHEDULERS[schedule](throughout), range(12))
    scheduler = SCHEDULERS[schedule](adamw)
    train(model, adamw, scheduler, range(switch))
    before = copy.deepcopy(adamw.state_dict()["state"])
    with pytest.raises(ValueError, match="pass it as scheduler="):
        SlabAdamW.from_adamw(model, adamw)
    optimizer = SlabAdamW.from_adamw(model, adamw, stats_every=2, scheduler=scheduler)
    train(model, optimizer, scheduler, range(switch, 12))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-10, rtol=0)
    torch.testing.assert_close(adamw.state_dict()["state"], before, atol=0, rtol=0)
    assert optimizer.last_stats.slabs["slab1"].update_ratio > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda params: torch.optim.SGD(params), "adamw is a SGD"),
        (lambda params: torch.optim.AdamW(params, amsgrad=True), "amsgrad=True"),
        (lambda params: torch.optim.Adam(params, weight_decay=0.1), "decay to the gradient"),
        (lambda params: torch.optim.AdamW([*params, torch.ones(7)]), r"shape \[7\] that is not"),
    ],
)
def test_another_update_is_refused(make, message):
    model = nn.Linear(2, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        SlabAdamW.from_adamw(model, make(model.parameters()))
