"""Packed rows give what their documents give alone, on both sides."""

import itertools

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import parity
from parity.twins.memory.cases import packed_scan_case
from tests.helpers.memory_sides import Side, assert_same, both_sides, jax_side, plain, torch_side
from twinspec.memory import most_chunks

pytestmark = pytest.mark.usefixtures("x64")

LENGTH = 23
LAYER = {"heads": 2, "chunk_size": 4, "hidden": 5}


def draw(seed):
    """Two rows, from documents of one token to none at all, with holes."""
    rng = np.random.default_rng(seed)
    ids = (rng.random((2, LENGTH)) < rng.choice([0, 0.1, 0.3, 0.7, 1], (2, 1))).cumsum(1) % 3 * 2
    mask = rng.random((2, LENGTH)) < rng.choice([0.7, 1], (2, 1))
    x, weights = rng.standard_normal((2, 2, LENGTH, 6))
    return np.where(mask[..., None], x, np.nan), mask, np.where(mask, ids, 9), weights


def with_gradients(layer, x, weights, run):
    x = torch.tensor(x, requires_grad=True)
    y = run(x)
    grads = torch.autograd.grad((y * torch.tensor(weights)).sum(), [x, *layer.parameters()])
    return y, grads[0], grads[1:]


def one_at_a_time(layer, x, mask, ids):
    y = torch.zeros_like(x)
    for row in range(len(x)):
        for _, positions in itertools.groupby(np.flatnonzero(mask[row]), ids[row].__getitem__):
            positions = list(positions)
            y[row, positions] = layer(x[row, positions][None])[0][0]
    return y


@pytest.mark.parametrize("options", [{}, {"recompute": True, "depth": 3}], ids=str)
def test_torch_gives_each_documents_outputs_and_gradients(options):
    layer = Side(torch_side).make("NeuralMemory", 6, **LAYER | options)
    for seed in range(20):
        x, mask, ids, weights = draw(seed)
        given = torch.tensor(mask), torch.tensor(ids)
        packed = with_gradients(layer, x, weights, lambda x, g=given: layer(x, None, *g)[0])
        alone = with_gradients(
            layer, x, weights, lambda x, m=mask, i=ids: one_at_a_time(layer, x, m, i)
        )
        assert_same(packed, alone, 1e-9)


@pytest.mark.slow
def test_jax_under_jit_gives_each_documents_outputs_and_gradients():
    layer, port = (Side(side).make("NeuralMemory", 6, **LAYER) for side in (torch_side, jax_side))
    parity.copy_weights(layer, port)

    @nnx.jit
    def packed(port, x, mask, ids, weights):
        def loss(port, x):
            y, _ = port(x, None, mask, ids)
            return (y * weights).sum(), y

        (grads, d_x), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(port, x)
        return y, d_x, grads["taps"][...], grads["initial"][0][...], grads["gate_bias"][...]

    for seed in range(20):
        x, mask, ids, weights = draw(seed)
        y, d_x, grads = with_gradients(
            layer, x, weights, lambda x, m=mask, i=ids: one_at_a_time(layer, x, m, i)
        )
        named = dict(zip(dict(layer.named_parameters()), grads, strict=True))
        expected = y, d_x, named["taps"], named["initial.0"], named["gate_bias"]
        assert_same(packed(port, x, mask, ids, weights), expected, 1e-9)


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("cut", [4, 6, 7])
@pytest.mark.parametrize("name", ["segment_ids", "position_ids"])
def test_a_packed_row_may_be_cut_anywhere(side, name, cut):
    layer = side.make("NeuralMemory", 6, **LAYER)
    run = nnx.jit(type(layer).__call__) if side.package is jax_side else type(layer).__call__
    x = np.random.default_rng(0).standard_normal((2, 12, 6))
    ids = np.array([[0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 2], [0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 3, 3]])
    given = ids
    if name == "position_ids":
        given = np.array([np.arange(12) - np.searchsorted(row, row) for row in ids])
    state, pieces = layer.init_state(2), []
    for span in slice(cut), slice(cut, 12):
        y, state = run(
            layer, side.convert(x[:, span]), state, **{name: side.convert(given[:, span])}
        )
        pieces.append(plain(y))
    y, last = run(layer, side.convert(x), layer.init_state(2), None, side.convert(ids))
    assert_same((np.concatenate(pieces, 1), state[:-1]), (y, last[:-1]))


@pytest.mark.slow
@both_sides
def test_ids_that_start_again_or_are_positions_are_refused(side, tmp_path):
    layer, x = side.make("NeuralMemory", 6, **LAYER), side.convert(np.ones((1, 8, 6)))
    ids = side.convert(np.array([[0] * 4 + [1] * 4]))
    side.package.save_state(tmp_path / "state", layer(x, segment_ids=ids)[1])
    with pytest.raises(ValueError, match="lower than the last"):
        layer(x, side.package.load_state(tmp_path / "state"), segment_ids=ids)
    with pytest.raises(ValueError, match="pass them as position_ids"):
        layer(x, segment_ids=side.convert(np.array([[0, 1, 2, 0, 1, 2, 3, 4]])))


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_spoils_the_rest_of_its_own_document_alone(side, bad):
    layer = side.make("NeuralMemory", 6, **LAYER | {"chunk_size": 16})
    x, ids = (
        np.random.default_rng(0).standard_normal((1, 16, 6)),
        side.convert(np.arange(16)[None] // 3),
    )
    expected = plain(layer(side.convert(x), segment_ids=ids)[0]).copy()
    x[0, 7], expected[0, 7:9] = bad, np.nan
    np.testing.assert_allclose(
        plain(layer(side.convert(x), segment_ids=ids)[0]), expected, atol=1e-12
    )


@pytest.mark.parametrize("package", [torch_side, jax_side], ids=["torch", "jax"])
def test_no_row_takes_more_chunks_than_a_compiled_program_has(package):
    patterns = np.array(list(itertools.product([False, True], repeat=11)))
    restarts = np.pad(patterns, ((0, 0), (1, 0)))
    for size, position in (4, 0), (4, 3), (6, 0), (6, 5):
        given = np.ones_like(restarts), restarts, np.full(len(restarts), position)
        lay_out = package._packing.lay_out
        lay_out = jax.jit(lay_out, static_argnums=3) if package is jax_side else lay_out
        layout = plain(lay_out(*Side(package).convert(given), size))
        assert layout.offset.max() < size
        assert layout.chunk.max() < most_chunks(12, size, aligned=not position, packed=True)


@pytest.mark.slow
@both_sides
def test_a_written_state_is_not_taken_for_the_initial_weights(side):
    case = packed_scan_case()
    ids, weights = side.convert((case["segment_ids"], case["weights"]))
    y, state = side.scan(case, segment_ids=ids)
    assert_same(y, side.scan(case, segment_ids=ids, initial=weights)[0])
    with pytest.raises(ValueError, match="pass initial"):
        side.scan(case, state=state, segment_ids=ids)
    with pytest.raises(ValueError, match="initial has the shapes"):
        side.scan(case, segment_ids=ids, initial=weights[:1])
    with pytest.raises(TypeError, match="segment_ids has dtype float"):
        side.scan(case, segment_ids=side.convert(case["lr"]))
    if side.package is jax_side:
        y, _ = jax.jit(lambda state: side.scan(case, state=state, segment_ids=ids))(state)
        assert np.isnan(y[-1]).all()
