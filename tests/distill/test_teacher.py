"""`teacher_top_k` and `restrict_vocabulary`, on both sides."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_impl import distill as jax_side
from parity.twins.distill.reference import dense_top_k
from torch_impl import distill as torch_side
from twinspec.distill import TeacherTopK

pytestmark = pytest.mark.usefixtures("x64")
both_sides = pytest.mark.parametrize("side", [torch_side, jax_side], ids=["torch", "jax"])
RNG = np.random.default_rng(0)
HIDDEN, HEAD = RNG.normal(size=(2, 3, 4)), RNG.normal(size=(11, 4))
TEACHER = TeacherTopK([[7, 3]], np.log([[0.5, 0.25]]), [0.25])


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("temperature", [0.5, 1.0, 4.0])
def test_a_model_has_no_loss_against_its_own_top_k(side, temperature):
    teacher = side.teacher_top_k(HIDDEN @ HEAD.T, 3, temperature)
    assert abs(side.bucket_loss(HIDDEN, HEAD, teacher, temperature=temperature).loss) < 1e-13
    unmarked = TeacherTopK(*teacher)
    assert side.bucket_loss(HIDDEN, HEAD, unmarked, temperature=2 * temperature).loss > 1e-2
    if temperature != 1:
        kept = pickle.loads(pickle.dumps(side.restrict_vocabulary(teacher, np.arange(len(HEAD)))))
        with pytest.raises(ValueError, match=f"the teacher is at {temperature}"):
            side.bucket_loss(HIDDEN, HEAD, jax.tree.map(lambda x: x, kept))


@settings(max_examples=100)
@given(st.integers(0, 2**16), st.integers(1, 40))
def test_torch_takes_the_lowest_of_tied_ids_in_16_bits(seed, k):
    logits = torch.tensor(np.random.default_rng(seed).integers(-2, 3, (3, 40))).bfloat16()
    found, expected = torch_side.teacher_top_k(logits, k), dense_top_k(logits, k)
    assert torch.equal(found.ids, expected[0])
    torch.testing.assert_close(list(found[1:3]), [x.float() for x in expected[1:]])


@both_sides
def test_a_tail_far_below_rounding_stays_accurate(side):
    tail = side.teacher_top_k(np.array([0, -60, -60], np.float32), 1).tail_mass
    assert float(tail) == pytest.approx(2 * math.exp(-60), rel=1e-5, abs=0)


@both_sides
def test_a_restricted_teacher_scores_a_pruned_head_by_its_own_rows(side):
    kept = side.restrict_vocabulary(TEACHER, [9, 3, 4])
    out = side.bucket_loss(np.ones((1, 1)), np.log([[1.0], [2.0], [5.0]]), kept, divergence="tvd")
    assert float(out.loss) == pytest.approx(0, abs=1e-7)


@both_sides
@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("teacher_top_k", (HEAD, 5), ValueError, "k is 5; it must be from 1 to 4"),
        ("teacher_top_k", (HEAD, 2.0), TypeError, "k is 2.0"),
        ("teacher_top_k", (HEAD, 2, 0.0), ValueError, "temperature is 0.0"),
        ("teacher_top_k", ([[1, 2]], 1), TypeError, "logits has dtype int"),
        ("restrict_vocabulary", (TEACHER, [3, 4, 3]), ValueError, "holds 3, more than once"),
        ("restrict_vocabulary", (TEACHER, [3, -1]), ValueError, "holds -1, which is negative"),
        ("restrict_vocabulary", (TEACHER, [True, False]), TypeError, "kept_ids has dtype bool"),
        ("restrict_vocabulary", (tuple(TEACHER), [3]), TypeError, "teacher is a tuple"),
    ],
)
def test_a_bad_argument_is_named(side, name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(side, name)(*arguments)


def test_under_jit_a_bad_value_gives_nan():
    teacher = jax.tree.map(jnp.asarray, TeacherTopK(*map(np.array, TEACHER[:3])))
    assert np.isnan(
        jax.jit(jax_side.restrict_vocabulary)(teacher, jnp.array([3, 3])).tail_mass
    ).all()
    top_k = jax.jit(jax_side.teacher_top_k, static_argnums=1)
    assert np.isnan(top_k(HEAD, 2, -1.0).logp).all()


@pytest.mark.slow
def test_both_compile_as_one_graph_in_torch():
    def both(logits, kept):
        return torch_side.restrict_vocabulary(torch_side.teacher_top_k(logits, 3, 2.0), kept)[:3]

    torch.compiler.reset()
    arguments = torch.tensor(HIDDEN @ HEAD.T).round(), torch.tensor([5, 0, 7, 2])
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), both(*arguments))
