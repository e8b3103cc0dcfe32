import numpy as np
import optax
import pytest
import torch
from torch import optim

import parity


def with_cosine(params):
    optimizer = optim.SGD(params, 0.1, momentum=0.9)
    return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)


@pytest.mark.parametrize(
    ("original", "port"),
    [
        (lambda p: optim.Adam(p, 1e-2), optax.adam(1e-2)),
        (lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True), optax.sgd(0.1, 0.9, nesterov=True)),
        (lambda p: optim.Adamax(p, 1e-2), optax.adamax(1e-2)),
        (lambda p: optim.Adadelta(p, 1.0), optax.adadelta(1.0)),
        (with_cosine, optax.sgd(optax.cosine_decay_schedule(0.1, 100), 0.9)),
    ],
    ids=["adam", "nesterov", "adamax", "adadelta", "cosine"],
)
def test_equal_optimizers_agree_in_float64(original, port):
    report = parity.compare_optimizers(original, port)
    assert (report.verdict, report.judged_at, report.first_step) == ("agree", "float64", None)
    assert len(report.steps) == 100


def test_a_schedule_that_is_one_step_late_is_caught_at_that_step():
    def original(params):
        optimizer = optim.SGD(params, 0.1)
        return optimizer, optim.lr_scheduler.MultiStepLR(optimizer, [30], 0.5), None

    def port(boundary):
        return optax.sgd(optax.piecewise_constant_schedule(0.1, {boundary: 0.5}))

    assert parity.compare_optimizers(original, port(30)).ok
    report = parity.compare_optimizers(original, port(31))
    assert (report.first_step, report.findings[0].where) == (31, "step 31")
    assert "2 times torch's" in report.hints[0]


def test_a_rate_that_is_off_by_1e_8_is_caught():
    assert not parity.compare_optimizers(
        lambda p: optim.Adam(p, 1e-3), optax.adam(1e-3 * (1 + 1e-8))
    ).ok


def test_the_users_parameters_keep_their_nest_for_masks_and_are_not_moved():
    model = torch.nn.Linear(3, 2)
    before = model.weight.detach().clone()
    report = parity.compare_optimizers(
        lambda p: optim.AdamW([{"params": p[:1]}, {"params": p[1:], "weight_decay": 0}], 1e-3),
        optax.adamw(1e-3, weight_decay=1e-2, mask={"weight": True, "bias": False}),
        model,
    )
    report.raise_if_failed()
    assert torch.equal(model.weight, before)


def test_an_optimizer_that_raises_is_a_finding():
    report = parity.compare_optimizers(lambda p: optim.SGD(p, -1), optax.sgd(1.0))
    assert [finding.kind for finding in report.findings] == ["exception"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, optax.sgd(1.0)), "pass a function of the parameters"),
        ((optim.SGD, optax.sgd), "pass an optax transformation"),
        (
            (optim.SGD, optax.sgd(1.0), {"count": np.arange(3)}),
            r"params\['count'\] is not a floating",
        ),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        parity.compare_optimizers(*arguments)
