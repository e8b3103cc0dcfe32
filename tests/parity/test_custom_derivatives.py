"""Common bugs in custom derivatives, and code that looks wrong but is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx

import parity

X = np.random.default_rng(0).normal(size=(3, 4))
BOTH = ("reverse", "forward")


def square(backward=lambda x, g: 2 * x * g, slope=2.0):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return backward(*ctx.saved_tensors, upstream)

        @staticmethod
        def jvp(ctx, tangent):
            return slope * ctx.saved_tensors[0] * tangent

    return Square.apply


def raw(tensor):
    """Read the memory as a kernel does if it assumes that the tensor is contiguous."""
    return tensor.as_strided(tensor.shape, (tensor.shape[1], 1))


def test_a_wrong_jvp_is_caught_in_forward_mode():
    assert parity.check_gradients(square(), X, modes=BOTH).ok
    assert parity.check_gradients(square(slope=3), X).ok
    (finding,) = parity.check_gradients(square(slope=3), np.array(2.0), modes=BOTH).findings
    assert finding.message == "the forward-mode derivative is 6 but finite differences give 4"
    assert not parity.check_gradients(square(slope=2 + 1e-6), X, modes=BOTH).ok
    assert not parity.check_gradients(square(slope=np.nan), X, modes=BOTH).ok
    assert parity.check_gradients(square(lambda *_: 1 / 0), X, modes=("forward",)).ok


@pytest.mark.parametrize(("slope", "verdict"), [(2, "agree"), (2.00001, "differ")])
def test_forward_mode_in_jax(slope, verdict):
    fn = jax.custom_jvp(lambda x: x.astype(jnp.bfloat16) ** 2)
    fn.defjvps(lambda tangent, _, x: slope * x * tangent)
    assert parity.check_gradients(fn, X, framework="jax", modes=("forward",)).verdict == verdict


def test_a_missing_jvp_is_named():
    fn = jax.custom_vjp(jnp.sin)
    fn.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.cos(x) * g,))
    assert "no `jvp`" in parity.check_gradients(fn, X, framework="jax", modes=BOTH).hints[0]


@pytest.mark.parametrize(
    "backward",
    [lambda x, g: 2 * x * raw(g), lambda x, g: 2 * x * g.view(-1).view(3, 4)],
    ids=["reads raw memory", "takes a view"],
)
def test_a_backward_pass_that_assumes_a_contiguous_upstream_gradient_is_caught(backward):
    fn = square(backward)
    for report in parity.check_gradients(fn, X), parity.compare(fn, jnp.square, X):
        assert report.verdict == "differ"
        assert "contiguous" in report.hints[0]


@pytest.mark.parametrize(
    "x", [torch.tensor(X.T.copy()).T, torch.tensor(np.tile(X, 2))[:, :4], X.T.copy().T]
)
def test_the_callers_strides_are_kept(x):
    fn = square(lambda x, g: 2 * raw(x) * g)
    assert parity.check_gradients(fn, X).ok
    assert "contiguous" in parity.check_gradients(fn, x).hints[0]
    assert parity.check_gradients(square(), x).ok


def test_an_expanded_input_keeps_its_strides_and_a_transposed_numpy_array_may_be_viewed():
    seen = set()
    expanded = torch.tensor(X[0]).expand(3, 4)
    assert parity.compare(lambda x: seen.add(x.stride()) or x.sin(), jnp.sin, expanded).ok
    assert (0, 1) in seen
    assert parity.compare(lambda x: x.view(-1), jnp.ravel, X.T).ok


def with_statistic(slope, mark=True):
    class WithStatistic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            total = x.logsumexp(-1)
            if mark:
                ctx.mark_non_differentiable(total)
            return x * x, total

        @staticmethod
        def backward(ctx, upstream, _):
            return slope * torch.tensor(X) * upstream

    return WithStatistic.apply


def test_a_marked_output_is_compared_and_gets_no_gradient():
    def port(x, shift=0.0):
        return x * x, jax.nn.logsumexp(x, -1) + shift

    assert parity.check_gradients(with_statistic(2), X).ok
    assert not parity.check_gradients(with_statistic(2.1), X).ok
    assert not parity.check_gradients(with_statistic(2, mark=False), X).ok
    assert "output[1]" in parity.compare(with_statistic(2), port, X).notes[0]
    assert parity.compare(with_statistic(2), port, X).ok
    shifted = parity.compare(with_statistic(2), lambda x: port(x, 1e-8), X)
    assert [finding.where for finding in shifted.findings] == ["output[1]"]


def test_an_output_that_is_merely_detached_is_a_fault_until_it_is_accepted():
    def fn(x):
        return x * x, x.detach().sum()

    assert "ignore=['output[1]']" in parity.check_gradients(fn, X).hints[0]
    assert parity.check_gradients(fn, X, accept=parity.Accept(ignore="output[1]")).ok


@pytest.mark.parametrize("factor", [1, 5])
def test_a_modules_parameters_are_checked(factor):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return x @ (factor * self.weight - (factor - 1) * self.weight.detach()).T + self.bias

    class NnxLayer(nnx.Linear):
        def __call__(self, x):
            kernel = self.kernel[...]
            return x @ (factor * kernel - (factor - 1) * jax.lax.stop_gradient(kernel))

    for layer, name in (Layer(4, 2), "weight"), (NnxLayer(4, 2, rngs=nnx.Rngs(0)), "kernel"):
        report = parity.check_gradients(layer, X)
        assert [finding.where for finding in report.findings] == ([] if factor == 1 else [name])


def test_a_model_with_only_integer_inputs_has_gradients_to_check():
    ids, table = np.array([0, 2, 2]), linen.Embed(3, 4)
    assert parity.check_gradients(torch.nn.Embedding(3, 4), ids, order=2, modes=BOTH).ok
    assert parity.check_gradients(table.bind(table.init(jax.random.key(0), ids)), ids).ok


def test_the_derivative_in_a_message_is_an_entry_of_the_jacobian():
    (finding,) = parity.check_gradients(lambda x: x + (x.round() - x).detach(), X).findings
    assert "the derivative is 1 but finite differences give 0" in finding.message
    matrix = torch.tensor(np.arange(8.0).reshape(4, 2))
    (finding,) = parity.check_gradients(lambda x: x @ matrix + x.detach()[:2], X[0]).findings
    (row,), column = finding.index, finding.index[0]
    assert finding.message.endswith(
        f"is {2 * row + column} but finite differences give {2 * row + column + 1}, for output[{column}]"
    )


def test_an_iterative_solver_gets_a_hint_whose_fix_works():
    rng = np.random.default_rng(0)
    root, b = rng.normal(size=(30, 30)), rng.normal(size=30)
    matrix = root @ root.T + 30 * np.eye(30)
    solve = jax.jit(lambda b: jax.scipy.sparse.linalg.cg(matrix, b)[0])
    direct = lambda b: np.linalg.solve(matrix, b)  # noqa: E731
    for check in (
        lambda **options: parity.check_gradients(solve, b, framework="jax", **options),
        lambda **options: parity.compare(solve, direct, b, frameworks=("jax", "numpy"), **options),
    ):
        (hint,) = check().hints
        rtol = float(hint.partition("rtol=")[2].partition(")")[0])
        assert rtol < 1e-3
        check(accept=parity.Accept(rtol=rtol)).raise_if_failed()
    wrong = lambda b: solve(b + 0.01 * jax.lax.stop_gradient(b))  # noqa: E731
    assert not parity.check_gradients(wrong, b, framework="jax", accept=parity.Accept(rtol=1e-4)).ok


@pytest.mark.parametrize("fn", [torch.linalg.cholesky, lambda a: torch.linalg.eigh(a)[1].abs()])
def test_a_function_of_a_symmetric_matrix_gets_a_hint_only_if_it_is_right(fn):
    matrix = X.T @ X + np.eye(4)
    assert "symmetrised" in parity.check_gradients(fn, matrix).hints[0]
    wrong = parity.check_gradients(lambda a: fn(a + 0.1 * a.detach()), matrix)
    assert (wrong.verdict, wrong.hints) == ("differ", [])


def test_a_mark_excuses_no_other_output():
    def fn(x):
        square, total = with_statistic(2)(x)
        return square.detach(), 2 * total

    report = parity.check_gradients(fn, X)
    assert report.verdict == "differ"
    assert "taken of output[1]:" in report.notes[0]


def test_a_backward_pass_may_overwrite_its_saved_tensors():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, upstream):
            return ctx.slope.mul_(upstream)

    assert parity.check_gradients(Exp.apply, X).ok
    assert parity.compare(Exp.apply, jnp.exp, X).ok
