"""A side is also run as its user would run it: in its own dtype, with its own roundings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from tests.helpers.ports import normal

X = normal(5, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [RuntimeError("no kernel"), NotImplementedError("Unsupported dtype")]
)
def test_a_side_that_raises_in_the_dtype_it_was_given_differs(error):
    def kernel(x):
        if x.dtype == torch.bfloat16:
            raise error
        return x.tanh()

    (finding,) = parity.compare(kernel, jnp.tanh, torch.tensor(X).bfloat16()).findings
    assert (finding.kind, finding.where, finding.cause) == ("exception", "torch", "own_dtype")
    assert parity.compare(kernel, jnp.tanh, X).ok


@pytest.mark.parametrize(
    "pair", [(torch.linalg.inv, jnp.linalg.inv), (torch.linalg.svdvals, jnp.linalg.svdvals)]
)
def test_an_operator_that_the_framework_lacks_for_a_dtype_is_a_note(pair):
    report = parity.compare(*pair, torch.tensor(X[:4]).bfloat16())
    assert (report.verdict, "was not checked" in report.notes[0]) == ("agree", True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float64_inputs_are_cast_to_a_narrower_models_dtype(dtype):
    model, x = nn.Linear(4, 3).to(dtype), X.astype(float)
    assert parity.compare_modules(model, nn.Linear(4, 3).to(dtype), x).notes == []
    assert parity.compare(lambda x: model(x), lambda x: model(x), x, frameworks=("torch",) * 2).ok


def test_inputs_too_wide_for_both_models_are_cast_but_not_those_that_only_the_port_rejects():
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype))

    port = nn.Linear(4, 3).bfloat16()
    assert parity.compare_modules(port, port, X).ok
    assert (
        parity.compare_modules(Casting(4, 3).bfloat16(), port, X).findings[0].cause == "own_dtype"
    )


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_that_holds_a_computed_weight_is_compared():
    assert parity.compare_modules(*(nn.utils.weight_norm(nn.Linear(4, 3)) for _ in range(2)), X).ok


def test_the_accuracy_is_still_checked_for_those_inputs():
    def apply(p, x):
        return (x.astype(jnp.bfloat16) @ p["weight"].T.astype(jnp.bfloat16)).astype(x.dtype)

    port = apply, {"weight": jnp.zeros((3, 4))}
    report = parity.compare_modules(nn.Linear(4, 3, bias=False), port, X.astype(float))
    assert (report.verdict, report.findings[0].cause) == ("precision", "cast")


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "agree"), (1.001, "differ")])
def test_activation_checkpointing_changes_nothing(use_reentrant, factor, verdict):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            x = factor * x + (1 - factor) * x.detach()
            return checkpoint(super().forward, x, use_reentrant=use_reentrant)

    layers = lambda: (nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))  # noqa: E731
    port = Recomputed(*layers())
    assert parity.compare_modules(nn.Sequential(*layers()), port, X).verdict == verdict
    assert all(parameter.grad is None for parameter in port.parameters())


@pytest.mark.slow
def test_so_does_that_of_a_transformers_model():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=9, num_hidden_layers=1, use_cache=False, **sizes)
    original, port = LlamaModel(config), LlamaModel(config)
    port.gradient_checkpointing_enable()
    parity.compare_modules(original, port, np.arange(6)[None], train=True).raise_if_failed()


@pytest.mark.parametrize(
    "port",
    [lambda x: (x + 1e4) - 1e4, lambda x: (x.astype(jnp.bfloat16) * 1).astype(x.dtype)],
    ids=["algebra", "excess precision"],
)
def test_compiling_drops_no_rounding_of_the_eager_call(port):
    assert parity.compare(torch.clone, port, X).verdict == "precision"


def test_compiling_hides_no_overflow():
    assert (
        parity.compare(torch.clone, lambda x: jnp.log(jnp.exp(x)), 100 + X).verdict == "precision"
    )
    assert parity.compare(torch.abs, lambda x: jnp.sqrt(x * x), 1e30 * X).verdict == "precision"


@pytest.mark.optimized
def test_compiling_adds_no_rounding_to_a_saturated_tanh():
    assert parity.compare(torch.tanh, jnp.tanh, 12 + X).ok


def test_a_function_that_is_jitted_rounds_as_xla_makes_it():
    port = jax.jit(lambda x: (x + 1e4) - 1e4)
    np.testing.assert_array_equal(port(X), X)
    assert parity.compare(torch.clone, port, X).ok


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda: torch.linspace(0, 1, 4), np.linspace(0, 1, 4)),
        (lambda: torch.arange(4) / 3, np.arange(4) / 3),
        (lambda: torch.tensor([0.1, 0.2, 0.3, 1]), np.array([0.1, 0.2, 0.3, 1])),
        (lambda: torch.full((4,), 1e300) / 3e300, np.full(4, 1 / 3)),
        (lambda: torch.arange(4).sqrt(), np.arange(4) ** 0.5),
    ],
)
def test_tensors_of_the_default_dtype_are_float64_in_a_float64_run(make, values):
    report = parity.compare(lambda x: x @ make(), lambda x: x @ values, X.astype(float))
    assert (report.verdict, report.judged_at, report.notes) == ("agree", "float64", [])
