"""Every component's functions on awkward tensors, with their annotated shapes checked.

JAX runs with strict promotion of dtypes and ranks.
"""

import functools
import importlib
import inspect
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jaxtyping import jaxtyped
from typeguard import check_type

from tests.helpers import component_calls as calls
from tests.helpers.component_calls import CALLS, COMPONENTS, SIZES, Side

each_call = pytest.mark.parametrize("call", CALLS)
each_side = pytest.mark.parametrize("name", ["torch", "jax"])

# They need several processes, a file or a whole run, and have tests of their own.
ELSEWHERE = {"save_state", "load_state", "broadcast_batch", "shard_batch", "load_weights"}
ELSEWHERE |= {"StatsRecorder.__init__", "SlabAdamW.step", "Learner.step", "Learner.evaluate"}
ELSEWHERE |= {"cache_teacher"}
ELSEWHERE |= {"VisionLanguageModel.extra_losses"}  # it is empty, for a subclass to fill
READ_VALUES = calls.model, calls.counts, calls.combiners, calls.balancer, calls.optimizer


def public_functions(name):
    """Each one's owner and name, if an annotation names an array."""
    for component in COMPONENTS:
        package = importlib.import_module(f"{name}_impl.{component}")
        for public in package.__all__:
            value = getattr(package, public)
            members = [(value, x) for x in vars(value)] if inspect.isclass(value) else []
            for owner, member in members or [(package, public)]:
                function = vars(owner)[member]
                if inspect.isfunction(function) and (member[0] != "_" or member == "__call__"):
                    annotations = str(inspect.signature(function))
                    if "Tensor" in annotations or "Array" in annotations:
                        yield owner, member


@pytest.fixture(scope="module", autouse=True)
def reached():
    names = set()

    def recording(function):
        types, signature = typing.get_type_hints(function), inspect.signature(function)

        @functools.wraps(function)
        def call(*args, **options):
            names.add(function)
            result = function(*args, **options)
            values = signature.bind(*args, **options).arguments | {"return": result}
            with jaxtyped("context"):
                for name in filter(values.__contains__, types):
                    check_type(values[name], types[name])
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, member in (*public_functions("torch"), *public_functions("jax")):
            patch.setattr(owner, member, recording(vars(owner)[member]))
        yield names


def strided(x):
    """Every second element of a larger block, with the axes in reverse order."""
    block = x.new_full([2 * size + 1 for size in x.shape[::-1]], 99)
    view = block[(slice(1, None, 2),) * x.ndim].permute(tuple(range(x.ndim))[::-1])
    return view.copy_(x)


def equal_rows(x, axes):
    return np.broadcast_to(x[:1], x.shape).copy() if axes[:1] == ["B"] else x


def broadcast(x):
    return x[:1].expand_as(x) if x.ndim and len(x) > 1 and (x == x[:1]).all() else x


def run(name, call, dtype="float64", lay_out=lambda x: x, abstract=False, **options):
    """The leaves of the result."""
    if name == "torch":

        def tensor(x):
            x = torch.tensor(x, device="meta" if abstract else "cpu")
            return lay_out(x.to(getattr(torch, dtype)) if x.is_floating_point() else x)

        return jax.tree.leaves(call(Side(name, tensor, getattr(torch, dtype), **options)))

    def array(x):
        return jnp.asarray(x, dtype if x.dtype.kind == "f" else None)

    side = Side(name, array, jnp.dtype(dtype), **options)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        traced = functools.partial(call, side)
        return jax.tree.leaves(jax.eval_shape(traced) if abstract else jax.jit(traced)())


@functools.cache
def plain(call):
    return run("torch", call)


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (
            np.asarray(x.detach().double() if torch.is_tensor(x) else x, np.float64)
            for x in (ours, theirs)
        )
        scale = max(np.abs(theirs).max(initial=0), 0.1)
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False, strict=True
        )


@each_call
def test_strided_tensors(call):
    assert_close(run("torch", call, lay_out=strided), plain(call), 1e-12)


@each_call
def test_broadcast_tensors(call):
    found = run("torch", call, lay_out=broadcast, draw=equal_rows)
    assert_close(found, run("torch", call, draw=equal_rows), 1e-12)


@pytest.mark.slow
@each_call
@pytest.mark.parametrize(
    "sizes", [SIZES | {"B": 0}, dict.fromkeys(SIZES, 1)], ids=["empty", "size 1"]
)
def test_the_sides_agree_on_the_smallest_sizes(call, sizes):
    assert_close(run("jax", call, sizes=sizes), run("torch", call, sizes=sizes), 1e-9)


@pytest.mark.slow
@each_call
@pytest.mark.parametrize(
    ("name", "dtype"), [("torch", "float16"), ("torch", "bfloat16"), ("jax", "bfloat16")]
)
def test_half_precision(name, call, dtype):
    assert_close(run(name, call, dtype), plain(call), 8 * float(jnp.finfo(dtype).eps))


@pytest.mark.slow
@each_call
@each_side
def test_tensors_without_values(name, call):
    if name == "torch" and call in READ_VALUES:
        pytest.skip("it reads values on the host")
    found = run(name, call, "float32", abstract=True)
    assert [x.shape for x in found] == [np.shape(x) for x in plain(call)]


@each_side
def test_every_public_function_of_arrays_is_called(name, reached):
    for call in CALLS:
        run(name, call, abstract=name == "jax")
    functions = [inspect.unwrap(vars(owner)[member]) for owner, member in public_functions(name)]
    called = set(map(inspect.unwrap, reached))
    assert {x.__qualname__ for x in functions if x not in called} <= ELSEWHERE
