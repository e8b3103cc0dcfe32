"""Masks, counts and extremes that are refused or come out right, alike on both sides."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from jax_impl import distill as jax_distill
from jax_impl import training as jax_training
from tests.helpers.memory_sides import both_sides, jax_side, plain, torch_side
from torch_impl import distill as torch_distill
from torch_impl import training as torch_training

pytestmark = pytest.mark.usefixtures("x64")

X = np.random.default_rng(0).normal(size=(1, 4, 4))


def other_components(side):
    return (
        (torch_distill, torch_training)
        if side.package is torch_side
        else (jax_distill, jax_training)
    )


def scan(side, x, mask):
    state = side.init_state(side.convert([np.zeros((1, 4, 4))]))
    return side.memory_scan(x, x, x, state, lr=0.1, momentum=0.0, decay=0.0, mask=mask)[0]


def reader(side, x, observed, answers):
    return side.make("SlotReader", heads=1, slots=2)(*3 * [x[:, None]], observed, answers).loss


def token_loss(side, x, mask):
    return other_components(side)[1].token_loss(x, side.convert(np.ones((1, 4), int)), mask).loss


def present(side, x, mask):
    distill = other_components(side)[0]
    rows = side.convert((np.zeros((1, 4, 1), int), np.zeros((1, 4, 1)), np.zeros((1, 4))))
    return distill.bucket_loss(x, x[0], distill.TeacherTopK(*rows, mask)).loss


MASKED = {
    "scan": scan,
    "layer": lambda side, x, mask: side.make("NeuralMemory", 4, chunk_size=2)(x, mask=mask)[0],
    "ports": lambda side, x, mask: (
        side.make("PortMemory", {"a": side.Port(4)}, dim=4)
        .write_read_loss({"a": x}, {"a": mask})
        .loss
    ),
    "observed": lambda side, x, mask: reader(side, x, mask, mask != 7),
    "answers": lambda side, x, mask: reader(side, x, mask != 7, mask),
    "token loss": token_loss,
    "present": present,
}


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("call", MASKED.values(), ids=MASKED)
def test_a_mask_of_segment_ids_or_an_additive_one_is_refused(side, call):
    x = side.convert(X)
    for bad in np.array([[1, 1, 2, 2]]), np.array([[0, 0, -1e9, -1e9]]):
        with pytest.raises(ValueError, match=r"must be (1 where|0 or 1)"):
            call(side, x, side.convert(bad))
    if side.package is jax_side:
        jitted = jax.jit(lambda mask: call(side, x, mask))
        assert np.isnan(jitted(np.array([[1, 1, 2, 2]]))).any()
        assert np.isfinite(jitted(np.array([[1, 1, 1, 0]]))).all()


@both_sides
def test_the_joint_loss_refuses_a_count_that_it_cannot_divide_by(side):
    def joint(tokens, count):
        arrays = side.convert((np.array(1.0), np.array([2.0]), np.array([tokens])))
        return side.joint_loss(*arrays, num_items_in_batch=count)

    assert plain(joint(0, 0)) == 1
    for count in -1, np.nan, np.inf, 0:
        with pytest.raises(ValueError, match="num_items_in_batch is"):
            joint(3, count)


@both_sides
def test_huge_logits_give_a_finite_loss_without_a_z_term(side):
    distill = other_components(side)[0]
    hidden, head = side.convert((np.float32([[1e20, 0]]), np.eye(2, dtype=np.float32)))
    teacher = distill.TeacherTopK([[0]], [[np.log(0.5)]], [0.5])
    assert plain(
        distill.bucket_loss(hidden, head, teacher, divergence="tvd").loss
    ) == pytest.approx(0.5)


def test_the_memory_layer_takes_an_empty_batch_backward_and_runs_on_the_meta_device():
    layer, empty = torch_side.NeuralMemory(8), torch.zeros(0, 5, 8, requires_grad=True)
    layer(empty)[0].sum().backward()
    assert empty.grad.shape == empty.shape
    assert not layer.output.weight.grad.any()
    with torch.device("meta"):
        y, _ = torch_side.NeuralMemory(8)(torch.zeros(2, 5, 8), mask=torch.ones(2, 5))
    assert (y.shape, y.is_meta) == ((2, 5, 8), True)


def test_recomputing_is_not_misled_by_a_state_that_is_overwritten_before_backward():
    def gradient(overwrite):
        x, state = torch.tensor(X / 3, requires_grad=True), torch_side.init_state([torch.tensor(X)])
        gates = {"lr": 0.1, "momentum": 0.5, "decay": 0.1}
        y, _ = torch_side.memory_scan(x, x, x, state, **gates, chunk_size=1, recompute=True)
        if overwrite:
            state.weights[0].zero_(), state.momentum[0].fill_(1)
        return torch.autograd.grad(y.square().sum(), x)

    torch.testing.assert_close(gradient(True), gradient(False), rtol=0, atol=0)


def test_a_frozen_part_stays_in_evaluation_mode_at_train():
    options = {"frame_shape": (1, 1, 1), "frozen": ["vision_encoder"]}
    ours = torch_training.VisionLanguageModel(*(torch.nn.Dropout() for _ in range(3)), **options)
    theirs = jax_training.VisionLanguageModel(*(nnx.Dropout(0.5) for _ in range(3)), **options)
    ours.train(), theirs.train()
    assert (ours.vision_encoder.training, ours.projector.training) == (False, True)
    assert (theirs.vision_encoder.deterministic, theirs.projector.deterministic) == (True, False)
