"""The bucket loss among torch's own machinery."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from experiments.benchmarks._measure import torch_peak_bytes
from parity.twins.distill import call
from parity.twins.distill.cases import CASES, ordinary
from tests.helpers.bucket_sides import as_torch, assert_same, run_torch
from torch_impl.distill import DRAFT_POSITION_WEIGHTS, bucket_loss


@pytest.fixture
def case():
    case = as_torch(ordinary())
    case["hidden"].requires_grad_()
    return case


def gradient(loss, case, **options):
    return torch.autograd.grad(loss, case["hidden"], **options)[0]


def test_backward_can_be_repeated_and_scaled(case):
    loss = call(bucket_loss, case).loss
    first = gradient(loss, case, retain_graph=True)
    assert first.any()
    torch.testing.assert_close(gradient(1024 * loss, case, retain_graph=True), 1024 * first)
    assert torch.equal(gradient(loss, case), first)


def test_results_may_be_changed_in_place_before_backward(case):
    expected = gradient(call(bucket_loss, case).loss, case)
    output = call(bucket_loss, case)
    output.per_position.zero_()
    torch.testing.assert_close(gradient(output.loss.mul_(2), case), 2 * expected)


def test_only_the_loss_carries_a_gradient(case):
    case["weights"].requires_grad_()
    output = call(bucket_loss, case)
    assert [result.requires_grad for result in output] == [True, False, False]
    assert [output.teacher_loss.requires_grad, output.label_loss.requires_grad] == [False, False]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_two_terms_add_up_to_the_loss_and_survive_a_compiler_and_a_copy(case, backend):
    function = (
        torch.compile(bucket_loss, backend=backend, fullgraph=True) if backend else bucket_loss
    )
    output = call(function, case, ce_weight=0.5)
    output = copy.copy(output)
    assert min(output.teacher_loss, output.label_loss) > 0
    torch.testing.assert_close(output.teacher_loss + output.label_loss, output.loss)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_derivative_raises_even_beside_other_terms(case, reduction):
    loss = call(bucket_loss, case, reduction=reduction).loss.sum() + case["hidden"].pow(3).sum()
    penalty = gradient(loss, case, create_graph=True).square().sum()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        penalty.backward()


@pytest.mark.parametrize(
    ("trained", "grad_mode", "products"),
    [(["hidden"], False, 1), (["hidden"], True, 2), (["hidden", "head"], True, 3), ([], True, 1)],
)
def test_the_head_is_multiplied_only_as_often_as_needed(trained, grad_mode, products):
    case = {k: v for k, v in as_torch(ordinary()).items() if k not in ("embed", "proj", "previous")}
    case["mask"][1] = False
    for name in trained:
        case[name].requires_grad_()
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(grad_mode):
        loss = call(bucket_loss, case).loss
        if loss.requires_grad:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 5 * 6 * 13


def test_memory_for_logits_does_not_grow_with_positions():
    def peak(positions):
        hidden = torch.ones(positions, 2, requires_grad=True)
        head = torch.ones(20_000, 2)
        labels = torch.zeros(positions, dtype=torch.long)
        return torch_peak_bytes(
            lambda: bucket_loss(hidden, head, None, labels=labels, chunk_size=50).loss.backward()
        )

    one_chunk = 50 * 20_000 * 4
    assert one_chunk <= peak(100) <= peak(1000) <= 1.05 * one_chunk


def test_autocast_changes_nothing_on_a_cpu():
    case = {k: v.astype(np.float32) if v.dtype == float else v for k, v in ordinary().items()}
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_torch(case)
    assert_same(actual, run_torch(case), 0)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.slow
def test_compiles_as_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(bucket_loss, fullgraph=True, backend=backend)
    case = CASES["every option, in chunks"]()
    assert_same(run_torch(case, compiled), run_torch(case), 1e-12)
    softened = CASES["softened, smoothed and unreduced"]()
    assert_same(run_torch(softened, compiled), run_torch(softened), 1e-12)
    case["labels"][1, 2] = 99
    poisoned = run_torch(case, compiled)
    assert np.isnan(poisoned["loss"])
    assert np.isnan(poisoned["head"]).all()
    assert np.argwhere(np.isnan(poisoned["per_position"])).tolist() == [[1, 2]]


@pytest.mark.slow
def test_compiled_code_follows_changing_shapes_and_settings():
    torch.compiler.reset()
    compiled = torch.compile(bucket_loss, fullgraph=True, backend="aot_eager")
    for length in (3, 4, 6):
        case = ordinary(batch=(2, length)) | {"ce_weight": 1 / length, "z_weight": 0.1 / length}
        assert_same(run_torch(case, compiled), run_torch(case), 1e-12)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_works_under_checkpointing_func_grad_and_inference_mode(case, reduction):
    def loss(hidden):
        return call(bucket_loss, case | {"hidden": hidden}, reduction=reduction).loss.sum()

    plain = loss(case["hidden"])
    expected = gradient(plain, case)
    assert torch.equal(
        gradient(checkpoint(loss, case["hidden"], use_reentrant=False), case), expected
    )
    assert torch.equal(torch.func.grad(loss)(case["hidden"]), expected)
    with torch.inference_mode():
        assert loss(case["hidden"]) == plain


def test_without_a_teacher_it_is_torchs_cross_entropy(case):
    hidden, head, labels = case["hidden"], case["head"], case["labels"]
    labels[0, 1] = -100
    expected = torch.nn.functional.cross_entropy((hidden @ head.T).flatten(0, 1), labels.flatten())
    torch.testing.assert_close(bucket_loss(hidden, head, None, labels=labels).loss, expected)


def test_the_preset_weights_are_not_rounded_to_float32(case):
    weight_sum = call(bucket_loss, case | {"weights": DRAFT_POSITION_WEIGHTS}).weight_sum
    assert weight_sum.item() == pytest.approx(6.7, abs=1e-14)


def test_a_changed_copy_of_the_result_keeps_its_two_terms():
    hidden, head, labels = torch.randn(3, 4), torch.randn(9, 4), torch.tensor([1, 2, 3])
    out = bucket_loss(hidden, head, None, labels=labels)
    assert out._replace(loss=2 * out.loss).label_loss == out.loss
