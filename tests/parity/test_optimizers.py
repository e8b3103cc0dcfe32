import numpy as np
import optax
import pytest
import torch
from torch import optim

import parity


def with_cosine(params):
    optimizer = optim.SGD(params, 0.1, momentum=0.9)
    return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_learning_rate_that_is_off_by_1e_8_is_caught():
    assert not parity.compare_optimizers(
        lambda p: optim.Adam(p, 1e-3), optax.adam(1e-3 * (1 + 1e-8))
    ).ok


@pytest.mark.slow
def test_the_users_parameters_keep_their_pytree_for_masks_and_are_not_moved():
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "wrong"),
    [
        (optax.adam(1e-3), optim.Adam, lambda p: optim.Adam(p, eps=1e-7)),
        (optim.Adam, lambda p: optim.Adam(p, foreach=True), lambda p: optim.Adam(p, eps=1e-7)),
        (optax.adam(1e-3), optax.adamw(1e-3, weight_decay=0), optax.adam(1e-3, eps=1e-7)),
    ],
    ids=["optax-torch", "torch-torch", "optax-optax"],
)
def test_any_two_optimizers_are_compared(first, second, wrong):
    assert parity.compare_optimizers(first, second, steps=20).ok
    assert parity.compare_optimizers(first, wrong, steps=20).first_step == 1


MUON = {"weight_decay": 0.1, "nesterov": False, "eps": 0.0}


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "hint"),
    [
        ({}, "bfloat16"),
        ({"learning_rate": 2e-3}, "2 times"),
        ({"weight_decay": 0.0}, "weight_decay"),
        ({"beta": 0.5}, "beta=0.95"),
    ],
)
def test_muons_bfloat16_hides_no_wrong_setting(change, hint):
    port = optax.contrib.muon(**{"learning_rate": 1e-3} | MUON | change)
    params = {"w": np.random.default_rng(0).normal(size=(8, 8))}
    report = parity.compare_optimizers(
        lambda p: optim.Muon(p, 1e-3, **MUON), port, params, steps=12
    )
    assert report.verdict == ("differ" if change else "precision")
    assert hint in report.hints[0]


@pytest.mark.slow
def test_optimizers_are_also_judged_at_the_parameters_own_dtype():
    weights = np.random.default_rng(0).normal(size=(4, 3))
    pair = lambda p: optim.Adafactor(p, 1e-2), optax.adafactor(1e-2, min_dim_size_to_factor=2)
    assert parity.compare_optimizers(*pair, weights).ok
    report = parity.compare_optimizers(*pair, weights.astype(np.float32))
    assert report.verdict == "precision"
    assert "in float32" in report.findings[0].message


@pytest.mark.slow
def test_optimizers_that_need_a_closure_minimise_the_same_loss():
    def lbfgs(history):
        return lambda p: optim.LBFGS(p, max_iter=2, history_size=history)

    assert parity.compare_optimizers(lbfgs(5), lbfgs(5), steps=8).ok
    assert parity.compare_optimizers(lbfgs(5), lbfgs(2), steps=8).verdict == "differ"
    assert parity.compare_optimizers(optax.lbfgs(), optax.lbfgs(), steps=8).ok

    def descent(params):
        optimizer = optim.SGD(params, 1e-4)
        step = optimizer.step
        optimizer.step = lambda closure: step(closure)
        return optimizer

    assert parity.compare_optimizers(descent, optax.sgd(1e-4), steps=8).ok


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1])
def test_a_long_schedule_is_sampled_and_its_corners_are_not_missed(late):
    taken = []

    def original(params):
        optimizer = optim.AdamW(params, 1e-3, weight_decay=0)
        return (
            optimizer,
            optim.lr_scheduler.MultiStepLR(optimizer, [31_234]),
            lambda: taken.append(1),
        )

    port = optax.adam(optax.piecewise_constant_schedule(1e-3, {31_234 + late: 0.1}))
    report = parity.compare_optimizers(original, port, steps=50_000)
    assert (report.ok, report.first_step) == ((False, 31_235) if late else (True, None))
    assert len(taken) < 50_000
    assert "of the 50000 steps were taken" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original", "port", "words"),
    [
        (lambda p: optim.Adagrad(p, 0.1), optax.adagrad(0.1), "initial_accumulator_value=0"),
        (lambda p: optim.NAdam(p, 2e-3), optax.nadam(2e-3), "momentum schedule"),
        (lambda p: optim.Adam(p, betas=(0.9, 0.95)), optax.adam(1e-3), "as if it were 0.999"),
        (lambda p: optim.SGD(p, 0.1, 0.9), optax.sgd(0.1, 0.9, nesterov=True), "nesterov=False"),
        (lambda p: optim.SGD(p, 0.1, 0.9), optax.sgd(0.1, 0.85), "as if it were 0.85."),
        (optim.Adam, optax.lion(1e-3), None),
        (optim.Adam, optax.adabelief(1e-3), None),
    ],
)
def test_a_hint_names_the_setting_that_explains_the_difference_or_is_absent(original, port, words):
    hints = parity.compare_optimizers(original, port, steps=20).hints
    assert words in hints[0] if words else not hints


def test_a_parameter_can_be_ignored():
    port = optax.adamw(1e-3, weight_decay=1e-2, mask={"weight": True, "bias": False})
    accept = parity.Accept(ignore=["params['bias']"])
    report = parity.compare_optimizers(optim.AdamW, port, steps=5, accept=accept)
    assert (report.ok, report.notes) == (True, accept.notes())


def test_the_corners_of_an_optax_schedule_are_not_missed():
    first, second = (
        optax.sgd(optax.piecewise_constant_schedule(0.1, {at: 0.1})) for at in (31_234, 31_235)
    )
    assert parity.compare_optimizers(first, second, steps=50_000).first_step == 31_235


def test_another_clipping_threshold_is_not_called_a_learning_rate():
    def original(params):
        return optim.SGD(params, 0.1), None, lambda: torch.nn.utils.clip_grad_norm_(params, 1.0)

    port = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1))
    assert "learning rate" not in str(parity.compare_optimizers(original, port, steps=10))


def test_parameters_that_count_as_large_are_compared_step_by_step(monkeypatch):
    monkeypatch.setattr("parity._core.inputs._LARGE", 1)
    report = parity.compare_optimizers(lambda p: torch.optim.SGD(p, 0.1), optax.sgd(0.1), steps=3)
    assert (report.verdict, len(report.steps)) == ("agree", 3)


def test_the_default_parameters_include_a_matrix_that_adafactor_factors():
    report = parity.compare_optimizers(
        optax.adafactor(1e-2), optax.adafactor(1e-2, factored=False), steps=3
    )
    assert (report.verdict, report.first_step) == ("differ", 1)


@pytest.mark.slow
def test_a_late_milestone_among_many_is_found_and_the_horizon_is_named():
    def stepped(milestones):
        def build(params):
            optimizer = torch.optim.SGD(params, 0.1)
            return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, 0.9), None

        return build

    epochs = list(range(50, 4501, 50))
    pair = stepped(epochs), stepped([*epochs[:70], 3551, *epochs[71:]])
    assert parity.compare_optimizers(*pair, steps=4600).first_step == 3551
    assert "No step after 5 " in parity.compare_optimizers(*pair, steps=5).untested[0]
