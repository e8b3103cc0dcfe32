import itertools
import json
import random

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from jax_impl import training as jax_side
from tests.helpers.noisy_examples import NoisyExamples
from torch_impl import training as torch_side


@pytest.fixture(params=[torch_side, jax_side], ids=["torch", "jax"])
def side(request):
    return request.param


@pytest.mark.slow
def test_batches_are_the_same_on_both_sides_with_or_without_workers():
    prints = {
        side.fingerprint(*side.SeededLoader(NoisyExamples(), 4, seed=3, workers=workers))
        for side, workers in itertools.product([torch_side, jax_side], [0, 2])
    }
    assert len(prints) == 1
    assert torch_side.SeededLoader(NoisyExamples(), 4, seed=4).fingerprint() not in prints


def test_each_epoch_holds_every_example_once_in_a_new_order(side):
    loader = side.SeededLoader(range(50), 8)
    first, second = (np.concatenate(list(loader)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(50)) != first != second
    assert len(list(side.SeededLoader(range(50), 8, drop_last=True))) == 6
    assert np.concatenate(list(side.SeededLoader(range(5), 2, shuffle=False))).tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_the_order_and_the_fingerprint_never_change(side):
    loader = side.SeededLoader(range(6), 3, seed=1)
    assert loader.fingerprint()[:16] == "59c3c679ebf556a0"
    assert [batch.tolist() for batch in loader] == [[4, 5, 1], [2, 0, 3]]


def test_a_fingerprint_moves_neither_the_loader_nor_any_random_state(side):
    loader = side.SeededLoader(NoisyExamples(), 4)
    next(iter(loader))

    def states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return torch_side.fingerprint(
            random.getstate(), numpy_state, torch.get_rng_state()
        ), loader.state_dict()

    before, ahead = states(), loader.fingerprint(5)
    assert states() == before
    assert side.fingerprint(*loader, *loader) == ahead


def test_torchs_own_generator_is_seeded_for_each_example(side):
    class Examples(list):
        def __getitem__(self, index):
            return torch.rand(())

    one, other = (
        np.concatenate(list(side.SeededLoader(Examples(range(6)), size))) for size in (2, 3)
    )
    assert one.tolist() == other.tolist()
    assert len(set(one)) == 6


def test_a_position_resumes_on_the_other_side_and_on_other_ranks(side):
    first = torch_side.SeededLoader(range(20), 6)
    list(first), next(iter(first))
    saved = json.loads(json.dumps(first.state_dict()))
    ranks = [side.SeededLoader(range(20), 6, rank=rank, ranks=2) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(saved)
    for whole, *shares in zip(first, *ranks, strict=True):
        assert [share.tolist() for share in shares] == [whole[::2].tolist(), whole[1::2].tolist()]
    with pytest.raises(ValueError, match="whose seed was 0, not 1"):
        side.SeededLoader(range(20), 6, seed=1).load_state_dict(saved)


def test_a_fingerprint_covers_dtype_shape_and_nesting(side):
    zeros = np.zeros(4, np.float32)
    batches = [
        [1, 23],
        [12, 3],
        ["1", "23"],
        ["12", "3"],
        [[1], 23],
        [[1, 23]],
        {"1": 23},
        {1: 23},
        1,
        1.0,
        True,
        "1",
        b"1",
        None,
        [],
        {},
        np.int64(1),
        np.array([1]),
        zeros,
        zeros.view(np.int32),
        zeros.reshape(2, 2),
        zeros[:0],
        zeros[:0].reshape(0, 2),
    ]
    assert len(set(map(side.fingerprint, batches))) == len(batches)
    assert side.fingerprint({"a": 1, "b": (2,)}) == side.fingerprint({"b": [2], "a": 1})
    assert side.fingerprint(np.array(["a", "bc"], object)) == side.fingerprint(["a", "bc"])
    assert side.fingerprint(np.arange(3, dtype=">i4")) == side.fingerprint(
        np.arange(3, dtype="<i4")
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "float32", "complex64", "uint8"])
@pytest.mark.parametrize("index", [(), (0, 1), (slice(None), 1), slice(0), (slice(1), 1)])
def test_a_tensor_has_the_fingerprint_of_the_equal_array(dtype, index):
    values = np.arange(6).reshape(2, 3)
    tensor = torch.tensor(values).to(getattr(torch, dtype)).T[index]
    array = values.astype(getattr(ml_dtypes, dtype, dtype)).T[index]
    assert (
        torch_side.fingerprint(tensor)
        == jax_side.fingerprint(jnp.asarray(array))
        == jax_side.fingerprint(array)
    )


def test_bad_input_is_named(side):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="holds itself"):
        side.fingerprint(cycle)
    with pytest.raises(TypeError, match="holds a set"):
        side.fingerprint({1})
    with pytest.raises(ValueError, match="too few for 2 ranks"):
        side.SeededLoader(range(5), 2, ranks=2)
    with pytest.raises(ValueError, match=r"shapes \[\[2\], \[3\]\]; pass a collate"):
        list(side.SeededLoader([np.ones(2), np.ones(3)], 2))
    with pytest.raises(ValueError, match="0 examples"):
        side.SeededLoader([], 2)
    with pytest.raises(ValueError, match=r"keys \['a'\], and another \['a', 'b'\]"):
        list(side.SeededLoader([{"a": 1}, {"a": 2, "b": 3}], 2, shuffle=False))


@pytest.mark.parametrize(
    "examples",
    [
        [1, 2.5],
        [np.arange(3)[::-1]] * 2,
        [None, 1],
        [np.array(["a"])] * 2,
        [np.ones(2, ml_dtypes.bfloat16)] * 2,
    ],
)
def test_odd_examples_are_stacked_alike(examples):
    assert (
        torch_side.SeededLoader(examples, 2).fingerprint()
        == jax_side.SeededLoader(examples, 2).fingerprint()
    )
