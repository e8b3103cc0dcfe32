"""Any two sides, the containers that they take, and what the user accepts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils import _pytree

import parity

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
LIBRARIES = {"torch": torch, "jax": jnp, "numpy": np}


@pytest.mark.parametrize("frameworks", list(itertools.product(LIBRARIES, repeat=2)), ids="-".join)
def test_any_two_frameworks_are_compared(frameworks):
    ours, theirs = (LIBRARIES[name] for name in frameworks)
    report = parity.compare(ours.tanh, theirs.tanh, X, frameworks=frameworks)
    assert report.ok
    assert len(report.measurements) == (1 if "numpy" in frameworks else 2)
    assert ("only its outputs" in str(report)) == ("numpy" in frameworks)
    wrong = parity.compare(
        ours.tanh, lambda x: theirs.tanh(x) * (1 + 1e-8), X, frameworks=frameworks
    )
    assert wrong.verdict == "differ"


def test_a_hint_calls_the_sides_what_they_are():
    def tanh_form(x):
        return functional.gelu(x, approximate="tanh")

    (same,) = parity.compare(functional.gelu, tanh_form, X, frameworks=("torch", "torch")).hints
    assert "torch (first) uses the exact form and torch (second) the tanh form" in same
    assert "jax" not in same.lower()
    (swapped,) = parity.compare(jax.nn.gelu, functional.gelu, X, frameworks=("jax", "torch")).hints
    assert "approximate=False" in swapped


@pytest.mark.parametrize("frameworks", ["torch", ("torch",), ("torch", "tensorflow")])
def test_unknown_frameworks_are_refused(frameworks):
    with pytest.raises(ValueError, match="frameworks is"):
        parity.compare(torch.sin, torch.sin, X, frameworks=frameworks)


class Box:
    def __init__(self, value, power):
        self.value, self.power = value, power


class JaxBox(Box):
    pass


class TorchBox(Box):
    pass


for register, kind in (
    (jax.tree_util.register_pytree_node, JaxBox),
    (_pytree.register_pytree_node, TorchBox),
):
    opened = lambda box: ([box.value], box.power)  # noqa: E731
    if kind is JaxBox:
        register(kind, opened, lambda power, leaves: JaxBox(*leaves, power))
    else:
        register(kind, opened, lambda leaves, power: TorchBox(*leaves, power))


@pytest.mark.parametrize("kind", [JaxBox, TorchBox])
def test_arrays_in_a_registered_class_are_differentiated(kind):
    def fn(box):
        return kind(box.value**box.power, 1)

    assert parity.compare(fn, fn, kind(X, 3)).ok
    cut = parity.compare(fn, lambda box: jax.lax.stop_gradient([box.value**3]), kind(X, 3))
    assert [(finding.kind, finding.where) for finding in cut.findings] == [("gradient", "box[0]")]


def test_an_unknown_object_that_holds_arrays_gets_a_note():
    report = parity.compare(lambda x, box: x * box.power, lambda x, box: x * 2, X, Box({"w": X}, 2))
    assert report.ok
    assert "box is a Box that holds arrays" in report.notes[0]


def test_a_random_key_is_passed_on():
    def noisy(x, key):
        return x * jax.random.bernoulli(key, 0.5, x.shape)

    assert parity.compare(noisy, jax.jit(noisy), X, jax.random.key(0), frameworks=("jax", "jax")).ok


def test_rtol_allows_that_much_and_is_noted():
    def check(fault):
        accept = parity.Accept(rtol=1e-4)
        return parity.compare(torch.sin, lambda x: (1 + fault) * jnp.sin(x), X, accept=accept)

    assert check(5e-5).ok
    assert "0.0001" in check(5e-5).notes[0]
    assert check(3e-4).verdict == "differ"


def test_ignored_outputs_and_gradients_are_left_out_and_the_rest_is_not():
    def check(*ignore):
        return parity.compare(
            lambda x, w: {"y": x * w.detach(), "extra": [x.sum(), "text"]},
            lambda x, w: {"y": x * w, "extra": [x.mean()]},
            X,
            X,
            accept=parity.Accept(ignore=ignore),
        )

    assert check("output['extra']", "w").ok
    assert "output['extra'], w" in check("output['extra']", "w").notes[0]
    assert [finding.where for finding in check("output['extra']").findings] == ["w"]
    assert check("output").verdict == "inconclusive"
    with pytest.raises(ValueError, match="ignore has 'z'"):
        check("output['extra']", "z")


@pytest.mark.parametrize(
    "options", [{"rtol": -1}, {"rtol": 1}, {"precision": "int8"}, {"ignore": [0]}]
)
def test_a_meaningless_allowance_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        parity.Accept(**options)


def test_a_twin_takes_the_same_options():
    def twin(fault, **options):
        port = lambda x: x.sin() * (1 + fault)  # noqa: E731
        options |= {"frameworks": ("torch", "torch"), "reference_framework": "numpy"}
        return parity.Twin("sine", torch.sin, port, [X], np.sin, **options).run()

    assert twin(0, modes=("reverse", "forward")).ok
    assert not twin(1e-6).ok
    assert twin(1e-6, accept=parity.Accept(rtol=1e-5)).ok


def test_a_gradients_finding_gives_numbers_that_the_user_can_reproduce():
    (finding,) = parity.compare(
        lambda x: 3 * x, lambda x: x + 2 * jax.lax.stop_gradient(x), X
    ).findings
    assert "torch gives 3, jax gives 1 for the sum of the outputs" in finding.message
    assert finding.error == 2


def test_a_large_models_gradients_are_all_compared_a_group_at_a_time(monkeypatch):
    monkeypatch.setattr("parity._core.comparison._GROUP_SIZE", X.size)
    right = parity.compare(lambda a, b, c: a * b * c, lambda a, b, c: a * b * c, X, X, X)
    assert [m.where for m in right.measurements] == ["output", "a", "b", "c"]
    for index, name in enumerate("abc"):
        wrong = parity.compare(
            lambda a, b, c: a * b * c,
            lambda *v, i=index: jax.lax.stop_gradient(v[i]) * v[i - 1] * v[i - 2],
            *(X, X, X),
        )
        assert [finding.where for finding in wrong.findings] == [name]
