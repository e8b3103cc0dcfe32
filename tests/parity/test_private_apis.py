"""Each private API of torch and JAX that the harness uses. A failure here means that one has moved."""

import re
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from parity._frameworks import jax_internals, torch_internals


def test_no_other_module_uses_one(pytestconfig):
    private = re.compile(r"\b(torch|jax)(\.\w+)*\._(?!_)\w|\._schema\b")
    sources = (pytestconfig.rootpath / "parity").rglob("*.py")
    users = {path.name for path in sources if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"jax_internals.py", "torch_internals.py"}


@pytest.mark.parametrize("name", jax_internals._HOOKS)
def test_jax_has_the_functions_that_choose_dtypes(name):
    assert callable(getattr(import_module(jax_internals._MODULE), name))


def test_patching_them_widens_a_cast():
    with jax.enable_x64(True), jax_internals.widening(np.dtype(float)):
        assert jax_internals.casts_are_widened()
    assert not jax_internals.casts_are_widened()


def test_a_widened_slice_takes_starts_of_two_integer_types():
    with jax.enable_x64(True), jax_internals.widening(np.dtype(float)):
        assert jax.lax.dynamic_slice(jnp.eye(2), (0, jnp.int32(1)), (1, 1)) == 0


def test_a_backward_rule_gets_its_own_line():
    def rule(_, upstream):
        return (jax.lax.sin(upstream),)

    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), rule)
    with jax_internals.lines_of_backward_rules(lambda file: file == __file__):
        equation = jax.make_jaxpr(jax.grad(fn))(1.0).eqns[-1]
    assert any(frame.function_name.endswith("rule") for frame in jax_internals.frames_of(equation))


def test_a_trace_can_evaluate_its_constants_and_lose_its_dead_code():
    def fn(x):
        jax_internals.evaluate_constants()
        table = jax.nn.relu(jnp.arange(3.0))
        assert not isinstance(table, jax.core.Tracer)
        return (jax.lax.mul(x, table), jax.lax.sin(x))[1]

    jaxpr, consts = jax_internals.without_dead_code(jax.make_jaxpr(fn)(jnp.ones(3)))
    assert ([equation.primitive.name for equation in jaxpr.eqns], consts) == (["sin"], [])


def test_xla_takes_the_options_and_keeps_a_cast():
    options = jax_internals.compiler_options(optimises=False)
    rounded = jax.jit(
        lambda x: (x.astype("bfloat16") * 3).astype("float32"), compiler_options=options
    )
    assert rounded(1 + 2.0**-7) == 3.03125


def test_a_module_holds_swapped_tensors_for_a_while():
    layer, zeros = torch.nn.Linear(1, 1), torch.zeros(1)
    with torch_internals.swapped(layer, {"bias": zeros}):
        assert layer.bias is zeros
    assert layer.bias is not zeros


def test_torch_tells_what_is_compiled_or_transformed():
    layer, seen = torch.nn.Tanh(), []
    assert not torch_internals.is_compiled_in_place(layer)
    layer.compile()
    assert torch_internals.is_compiled_in_place(layer)

    def observe(x):
        seen.append((torch_internals.is_under_compile(), torch_internals.is_under_functorch()))
        return x

    with torch.compiler.set_stance("force_eager"):
        for fn in (observe, torch.compile(observe), torch.vmap(observe)):
            fn(torch.ones(1))
    assert seen == [(False, False), (True, False), (False, True)]


def test_jax_shows_whether_it_traces_a_loop():
    seen = [jax_internals.is_tracing_a_loop()]
    body = jax.jit(lambda carry, _: (carry, seen.append(jax_internals.is_tracing_a_loop())))
    jax.lax.scan(body, 0, length=1)
    assert seen == [False, True]


def test_torch_describes_operators_and_counts_writes():
    assert torch_internals.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    x = torch.ones(2)
    assert [torch_internals.version_of(x), torch_internals.version_of(x.add_(1))] == [0, 1]


def test_tritons_language_runs_through_a_semantic_of_our_choice():
    tl = pytest.importorskip("triton.language")
    from parity._frameworks import triton_internals

    semantic = triton_internals.TritonSemantic(triton_internals.InterpreterBuilder())
    with triton_internals.language_run_by(semantic):
        assert (tl.arange(0, 2) + 1).handle.data.tolist() == [1, 2]
    with pytest.raises(ValueError, match="_semantic"):
        tl.arange(0, 2)


def test_also_after_tritons_own_interpreter_has_left_its_functions_in_place():
    tl = pytest.importorskip("triton.language")
    from parity._frameworks import triton_internals

    left = triton_internals.interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl}))
    semantic = Mock()
    try:
        with triton_internals.language_run_by(semantic):
            tl.arange(0, 2)
    finally:
        left.restore()
    semantic.arange.assert_called_once()


def test_torch_tells_a_backward_pass_and_suspends_its_modes():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(torch_internals.is_in_backward()))
    x.backward()
    assert (seen, torch_internals.is_in_backward()) == ([True], False)
    with torch.device("meta"), torch_internals.without_modes():
        assert torch.ones(1).is_cpu
