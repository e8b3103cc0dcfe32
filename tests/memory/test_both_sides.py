"""What holds for the recurrence and the layer on both sides."""

import dataclasses
import inspect
import itertools
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

import parity
from parity.twins.memory import TWINS, calls, jax_side, reference, torch_side
from parity.twins.memory.cases import scan_case
from tests.helpers.memory_sides import TOKENS, Side, assert_same, both_sides, plain

pytestmark = pytest.mark.usefixtures("x64")

SWEEP = parity.Twin(
    "sweep",
    partial(calls.call_scan, torch_side),
    partial(calls.call_scan, jax_side),
    {
        f"depth {depth}, chunk {chunk}": partial(scan_case, depth, chunk, length=7, extreme=True)
        for depth, chunk in [(1, 5), (2, 1), (3, 2)]
    },
    reference.scan_by_hand,
)
LAYER = {"heads": 2, "chunk_size": 4, "hidden": 5}
X = np.random.default_rng(0).standard_normal((2, 16, 6))
CHECKS = [
    pytest.param(check, marks=() if index else pytest.mark.optimized)
    for twin in [*TWINS, SWEEP]
    for index, check in enumerate(twin.checks()[::-1])
]


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_both_sides_and_the_reference_agree_to_1e_9_in_float64(check):
    report = check.run()
    report.raise_if_failed()
    assert report.judged_at == "float64"
    assert not report.findings
    assert max(measurement.error for measurement in report.measurements) < 1e-9


@pytest.mark.slow
def test_the_harness_catches_a_missing_term_in_the_inner_gradient(monkeypatch):
    monkeypatch.setattr(
        "torch.lerp", lambda start, end, weight: weight
    )  # SiLU's slope as the sigmoid
    assert next(iter(TWINS[0].checks()[1:])).run().verdict == "differ"


@both_sides
def test_two_tokens_give_the_values_computed_by_hand(side):
    ones = side.convert(np.ones((1, 2, 1)))
    state = side.init_state(side.convert([np.ones((1, 1, 1))]))
    scan = partial(side.memory_scan, ones, ones, 3 * ones, state, lr=0.25, momentum=0.5, decay=0.5)
    assert plain(scan(chunk_size=1)[0]).ravel().tolist() == [1.5, 2.0]
    assert plain(scan(chunk_size=2)[0]).ravel().tolist() == [1.5, 2.25]


@both_sides
@pytest.mark.parametrize("edges", [(0, 6, 16), (0, 4, 4, 12, 16), range(17)], ids=str)
def test_any_split_gives_what_the_whole_gives(side, edges):
    case, state, pieces = scan_case(length=16, masked=True), None, []
    for start, stop in itertools.pairwise(edges):
        y, state = side.scan(case, slice(start, stop), state)
        pieces.append(plain(y))
    assert_same((np.concatenate(pieces, 1), state), side.scan(case))


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("edges", [(0, 6, 16), range(17)], ids=str)
def test_the_layer_splits_too(side, edges):
    layer = side.make("NeuralMemory", 6, **LAYER)
    state = None
    pieces = []
    mask = np.arange(16) % [[3], [17]] != 1
    for start, stop in itertools.pairwise(edges):
        y, state = layer(side.convert(X[:, start:stop]), state, side.convert(mask[:, start:stop]))
        pieces.append(plain(y))
    assert_same((np.concatenate(pieces, 1), state), layer(side.convert(X), mask=side.convert(mask)))


@pytest.mark.slow
@both_sides
def test_a_row_alone_and_unpadded_gives_the_same(side):
    case = scan_case(masked=True)
    y, state = plain(side.scan(case))
    assert not y[~case["mask"]].any()
    for row, mask in enumerate(case["mask"]):
        alone = {name: case[name][row, mask][None] for name in TOKENS}
        found, own = side.scan(case | alone | {"weights": [w[row, None] for w in case["weights"]]})
        assert_same(
            (found[0], own[:4]), (y[row, mask], state.map(lambda x, row=row: x[row, None])[:4])
        )


@pytest.mark.slow
@both_sides
def test_the_layer_ignores_padding_and_a_neighbour_full_of_nan(side):
    layer = side.make("NeuralMemory", 6, **LAYER)
    mask = np.ones((2, 16), bool)
    mask[0, [0, 1, 7, 15]] = False
    x = np.where((mask & [[True], [False]])[..., None], X, np.nan)
    y, state = plain(layer(side.convert(x), mask=side.convert(mask)))
    assert_same((y[:1, mask[0]], state.map(lambda x: x[:2])), layer(side.convert(X[:1, mask[0]])))


@pytest.mark.slow
@both_sides
def test_no_output_depends_on_a_later_token(side):
    layer = side.make("NeuralMemory", 6, **LAYER)
    y = plain(layer(side.convert(X))[0])
    for edge in range(1, 16):
        changed = plain(layer(side.convert(X + (np.arange(16) >= edge)[:, None]))[0])
        np.testing.assert_array_equal(changed[:, :edge], y[:, :edge])
        assert (changed[:, edge] != y[:, edge]).all()


@both_sides
def test_a_read_writes_nothing_and_matches_the_last_output(side):
    case = scan_case()
    y, state = side.scan(case)
    assert_same(side.memory_read(side.convert(case["q"][:, -1:]), state), y[:, -1:])


@pytest.mark.slow
def test_recomputing_changes_no_value_and_no_gradient():
    report = parity.compare(
        *(partial(calls.call_scan, side, recompute=True) for side in (torch_side, jax_side)),
        case := scan_case(2, 2, length=21, masked=True),
    )
    assert report.ok
    assert parity.compare(
        partial(calls.call_scan, torch_side),
        partial(calls.call_scan, jax_side, recompute=True),
        case,
    ).ok


@both_sides
def test_another_chunk_size_is_refused_only_in_the_middle_of_a_chunk(side):
    case = scan_case()
    with pytest.raises(ValueError, match="middle of a chunk of 4; continue with chunk_size=4"):
        side.scan(case, slice(6, 8), side.scan(case, slice(6))[1], chunk_size=3)
    assert (
        side.scan(case, slice(8, 10), side.scan(case, slice(8))[1], chunk_size=3)[1].position[0]
        == 2
    )


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("reader", [Side(torch_side), Side(jax_side)], ids=["to torch", "to jax"])
def test_a_saved_state_continues_as_if_never_saved(side, reader, tmp_path):
    layers = {torch_side: Side(torch_side), jax_side: Side(jax_side)}
    layers = {package: one.make("NeuralMemory", 6, **LAYER) for package, one in layers.items()}
    parity.copy_weights(*layers.values())
    side.save_state(tmp_path / "state", layers[side.package](side.convert(X[:, :6]))[1])
    y, state = layers[reader.package](
        reader.convert(X[:, 6:]), reader.load_state(tmp_path / "state")
    )
    whole, expected = layers[side.package](side.convert(X))
    assert_same((y, state), (whole[:, 6:], expected))


@both_sides
def test_a_damaged_or_foreign_state_file_is_refused_by_name(side, tmp_path):
    path = tmp_path / "state"
    side.save_state(path, side.scan(scan_case())[1])
    data = path.read_bytes()
    arrays = safetensors.numpy.load_file(path)
    header = {"format": "gradtwin memory state", "format_version": "1"}
    for content, message in [
        (data[:-1], "cannot be read"),
        (b"", "cannot be read"),
        (safetensors.numpy.save(arrays), "something else"),
        (safetensors.numpy.save(arrays, header | {"format_version": "2"}), "upgrade gradtwin"),
        (safetensors.numpy.save(arrays | {"position": arrays["position"] + 4}, header), "outside"),
        (safetensors.numpy.save({"weights.0": arrays["weights.0"]}, header), "lacks the array"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"state.*{message}"):
            side.load_state(path)


@both_sides
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.ones((2, 11, 4))}, r"k has shape \[2, 11, 4\]; expected \[2, 11, 3\]"),
        ({"v": np.ones((2, 11, 2), int)}, "v has dtype int64"),
        ({"lr": np.ones((2, 11, 1))}, "lr has shape"),
        ({"mask": np.ones((1, 11))}, "mask has shape"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"weights": [np.ones((2, 3, 5)), np.ones((2, 4, 2))]}, r"weights\[1\] has shape"),
        ({"weights": np.ones((2, 3, 2))}, "must be a list"),
    ],
)
def test_bad_input_is_named(side, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        side.scan(scan_case() | change)


@both_sides
def test_the_layer_refuses_bad_settings_and_a_foreign_state(side):
    with pytest.raises(ValueError, match="multiple of heads"):
        side.make("NeuralMemory", 6, heads=4)
    layer = side.make("NeuralMemory", 6, **LAYER)
    with pytest.raises(ValueError, match="another layer or batch size"):
        layer(side.convert(X), layer.init_state(3))


@both_sides
def test_the_layer_takes_every_setting_with_its_default(side):
    defaults = dataclasses.asdict(side.LayerSettings(dim=6))
    del defaults["dim"]
    parameters = inspect.signature(side.NeuralMemory.__init__).parameters
    assert parameters.keys() - {"self", "dim", "rngs", "param_dtype"} == defaults.keys()
    assert {name: parameters[name].default for name in defaults} == defaults
    sizes = {"heads": 2, "depth": 3, "chunk_size": 5, "hidden": 7, "conv_size": 6, "max_rate": 0.1}
    for flag in "momentum", "decay", "recompute", "silu":
        options = sizes | {flag: not defaults[flag]}
        layer = side.make("NeuralMemory", 6, **options)
        assert layer.settings == side.LayerSettings(dim=6, **options)


@pytest.mark.slow
@both_sides
def test_reading_token_by_token_equals_reading_the_segment(side):
    layer = side.make("NeuralMemory", 6, heads=2, chunk_size=4)
    x = side.convert(np.random.default_rng(0).standard_normal((2, 12, 6)))
    reader = state = layer(x[:, :6])[1]
    reads = []
    for index in range(6, 12):
        y, reader = layer.read_and_advance(x[:, index : index + 1], reader)
        reads.append(plain(y))
    assert_same(np.concatenate(reads, 1), layer.read(x[:, 6:], state))
    assert_same(reader.weights, state.weights)
