"""A check runs where the user's tensors are, and finds mistakes of placement."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import parity

pytestmark = pytest.mark.gpu
X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def on_gpu(array=X):
    return torch.tensor(array, device="cuda")


def models(epsilon=1e-5):
    rngs = nnx.Rngs(0)
    original = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    norm = nnx.LayerNorm(8, epsilon=epsilon, use_fast_variance=False, rngs=rngs)
    return original, nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), norm, nnx.Linear(8, 2, rngs=rngs))


def wrong_on_a_gpu(x):
    return x.tanh() * (1.01 if x.is_cuda else 1)


@pytest.mark.usefixtures("any_gpu")
def test_a_fault_that_only_the_gpu_has_is_found():
    assert parity.compare(wrong_on_a_gpu, jnp.tanh, X).ok
    assert parity.compare(wrong_on_a_gpu, jnp.tanh, on_gpu()).verdict == "differ"
    with parity.on_device("cpu"):
        assert parity.compare(wrong_on_a_gpu, jnp.tanh, on_gpu()).ok


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("given", [on_gpu, lambda: X], ids=["tensor", "NumPy"])
def test_a_right_closure_agrees_and_the_report_names_its_device(given):
    weight = on_gpu(X.T)

    def layer(x):
        return x @ weight + torch.arange(3, device=weight.device) + weight.new_tensor(0.5)

    report = parity.compare(layer, lambda x: x @ X.T + jnp.arange(3) + 0.5, given())
    assert (report.verdict, report.judged_at) == ("agree", "float64"), report
    assert "torch on cuda:0" in " ".join(report.notes)
    assert parity.check_gradients(layer, given()).ok


@pytest.mark.usefixtures("any_gpu")
def test_a_missing_device_argument_is_found():
    pair = lambda x: x + torch.arange(4), lambda x: x + jnp.arange(4)
    assert parity.compare(*pair, on_gpu()).verdict == "differ"
    with parity.on_device("cuda"):
        assert parity.compare(*pair, X).verdict == "differ"


@pytest.mark.usefixtures("any_gpu")
def test_gradient_checks_find_it_too():
    assert parity.check_gradients(lambda x: x + torch.arange(4), on_gpu()).verdict == "differ"
    assert not parity.check_gradients(lambda x: x * (x.detach() if x.is_cuda else x), on_gpu()).ok


def test_inputs_on_two_devices_keep_them():
    def scaled(x, lengths):
        return x * on_gpu(lengths.numpy())[:, None]

    assert parity.compare(scaled, lambda x, n: x * n[:, None], on_gpu(), torch.tensor([3, 1, 2])).ok


def test_a_kernel_that_the_gpu_lacks_for_the_inputs_dtype_differs():
    x = on_gpu(X @ X.T).bfloat16()
    report = parity.compare(torch.linalg.inv, torch.linalg.inv, x, frameworks=("torch", "torch"))
    assert [finding.cause for finding in report.findings] == ["own_dtype"]


@pytest.mark.usefixtures("any_gpu")
def test_a_model_runs_on_its_device_and_stays_there():
    original, port = models()
    report = parity.compare_modules(original.cuda(), port, X)
    assert (report.verdict, "torch on cuda:0" in " ".join(report.notes)) == ("agree", True), report
    assert parity.compare_modules(original, models(1e-3)[1], on_gpu()).first_divergence == "1"
    assert parity.check_gradients(original, X).ok
    assert all(param.is_cuda for param in original.parameters())
    parity.copy_weights(original, port, X)
    np.testing.assert_allclose(port(X), original(on_gpu()).numpy(force=True), atol=1e-5)


def test_two_torch_models_each_run_on_their_own_device():
    class Layer(nn.Linear):
        def forward(self, x):
            return wrong_on_a_gpu(super().forward(x))

    layer = Layer(4, 2)
    assert parity.compare_modules(layer, copy.deepcopy(layer).cuda(), X).verdict == "differ"


@pytest.mark.gpu(count=2)
def test_a_model_that_spans_two_gpus_keeps_its_split():
    class Split(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x).to("cuda:1")))

    original, port = models()
    split = Split(original[0].to("cuda:0"), *original[1:].to("cuda:1"))
    assert parity.compare_modules(split, port, X).ok


def test_a_convolution_is_checked_without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    port = nnx.Conv(32, 32, (3, 3), padding="VALID", rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, 32, 8, 8)).astype(np.float32)
    with jax.default_matmul_precision(None):
        report = parity.compare_modules(nn.Conv2d(32, 32, 3).cuda(), port, x)
    assert (report.verdict, torch.backends.cudnn.allow_tf32) == ("agree", True), report


@pytest.mark.parametrize("lr", [lambda: 2**-10, lambda: on_gpu(2**-10)], ids=["number", "tensor"])
def test_a_fused_optimizer_agrees_at_float64(lr):
    with parity.on_device("cuda"):
        report = parity.compare_optimizers(
            lambda params: torch.optim.AdamW(params, lr(), weight_decay=0.1, fused=True),
            optax.adamw(2**-10, weight_decay=0.1),
            [X],
            steps=5,
        )
    assert (report.verdict, report.judged_at) == ("agree", "float64"), str(report)


def test_the_hint_on_epsilon_is_that_of_a_cpu():
    def hints():
        return parity.compare_optimizers(
            lambda params: torch.optim.RMSprop(params, 1e-3, alpha=0.9), optax.rmsprop(1e-3)
        ).hints

    with parity.on_device("cuda"):
        found = hints()
    assert found == hints() != []


@pytest.mark.usefixtures("any_gpu")
def test_an_optimizers_state_moves_to_jax_and_back():
    original, port = models()
    parity.copy_weights(original.cuda(), port)
    optimizer, other = (torch.optim.Adam(original.parameters(), 1e-3) for _ in range(2))
    original(on_gpu()).square().sum().backward()
    optimizer.step()
    target = nnx.Optimizer(port, optax.adam(1e-3), wrt=nnx.Param)
    parity.copy_optimizer_state(optimizer, target, original, port)
    parity.copy_optimizer_state(target, other, port, original)
    torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
