"""What holds for the bucket loss on both sides."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.twins.distill import TWINS
from parity.twins.distill.cases import CASES, ordinary
from tests.helpers.bucket_sides import SIDES, assert_same, run_reference
from twinspec.distill import DIVERGENCES

both_sides = pytest.mark.parametrize("run", SIDES.values(), ids=SIDES)


def check_case(check):
    """Quick are the ordinary case of each divergence, and the fullest case of one."""
    words = set(str(check).split("/"))
    is_fullest = "every option, in chunks" in words
    marks = [pytest.mark.optimized] if is_fullest else []
    is_quick = "ordinary" in words or (is_fullest and "kl" in words)
    if not is_quick or ("triton" in words and "kl" not in words):
        marks.append(pytest.mark.slow)
    return pytest.param(check, marks=marks)


CHECKS = [check_case(check) for twin in TWINS for check in twin.checks()]


def entropy(*masses):
    return -sum(mass * math.log(mass) for mass in masses)


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_both_sides_and_the_reference_agree_to_1e_9_in_float64(check):
    report = check.run()
    report.raise_if_failed()
    assert report.judged_at == "float64"
    assert not report.findings
    assert not report.notes
    assert max(measurement.error for measurement in report.measurements) < 1e-9


@both_sides
@pytest.mark.parametrize(
    ("divergence", "expected"),
    [
        ("kl", 0.5 * math.log(2) + 0.3 * math.log(1.2) + 0.2 * math.log(0.4)),
        ("tvd", 0.3),
        ("ace", math.log(4)),
        ("reverse_kl", 0.25 * math.log(0.5) + 0.25 * math.log(0.25 / 0.3) + 0.5 * math.log(2.5)),
        ("jsd", entropy(0.375, 0.275, 0.35) - (entropy(0.5, 0.3, 0.2) + 1.5 * math.log(2)) / 2),
    ],
)
def test_uniform_student_scores_the_value_computed_by_hand(run, divergence, expected):
    case = {
        "hidden": np.zeros(3),
        "head": np.ones((4, 3)),
        "ids": np.array([3, 1]),
        "logp": np.log([0.5, 0.3]),
        "tail_mass": np.array(0.2),
    }
    assert run(case, divergence=divergence)["loss"] == pytest.approx(expected, abs=1e-14)


@both_sides
def test_a_temperature_softens_the_divergence_alone(run):
    case = {
        "hidden": np.ones(1),
        "head": np.log([[9.0], [1.0]]),
        "ids": np.array([0]),
        "logp": np.log([0.5]),
        "tail_mass": np.array(0.5),
        "labels": np.array(1),
    }
    found = run(case, divergence="tvd", temperature=2.0, ce_weight=1.0, z_weight=1.0)
    assert found["loss"] == pytest.approx(4 * 0.25 + math.log(10) + math.log(10) ** 2, abs=1e-14)


@both_sides
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_without_a_divisor_a_weight_may_be_negative(run, reduction):
    case = ordinary() | {"reduction": reduction, "weights": np.linspace(-1, 1, 5)}
    assert_same(run(case), run_reference(case))


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("chunk_size", [1, 2, 4, 7, 10, 1000])
def test_chunk_size_changes_nothing(run, chunk_size):
    case = CASES["every option, in chunks"]()
    assert_same(run(case, chunk_size=chunk_size), run_reference(case))


@st.composite
def random_cases(draw):
    vocabulary = draw(st.integers(1, 9))
    batch = tuple(draw(st.lists(st.integers(0, 4), max_size=3)))
    k = draw(st.integers(1, vocabulary))
    seed = draw(st.integers(0, 2**16))
    case = ordinary(seed, batch=batch, width=draw(st.integers(1, 4)), vocabulary=vocabulary, k=k)
    case = {name: np.array(array) for name, array in case.items()}
    rng = np.random.default_rng(seed)

    def some(shape=batch):
        return np.asarray(rng.random(shape) < draw(st.sampled_from([0.3, 0.0, 0.7])))

    emptied = some((*batch, k))
    case["tail_mass"] += (np.exp(case["logp"]) * emptied).sum(-1)
    ids = np.where(emptied, -1, case["ids"])
    repeats = np.take_along_axis(ids, rng.integers(k, size=(*batch, 2)), -1)
    case["ids"] = np.concatenate([ids, repeats], -1)
    case["logp"] = np.concatenate([case["logp"], np.zeros((*batch, 2))], -1)
    case["labels"][some()] = -100
    case["present"] = np.asarray(~some())
    case["mask"] = np.asarray(~some())
    case["hidden"][~case["mask"]] = np.nan
    return case | {
        "divergence": draw(st.sampled_from(DIVERGENCES)),
        "ce_weight": 0.4,
        "z_weight": draw(st.sampled_from([0.0, 0.1])),
        "softcap": draw(st.sampled_from([None, 2.0])),
        "chunk_size": draw(st.none() | st.integers(1, 9)),
        "temperature": draw(st.sampled_from([1.0, 0.5, 3.0])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.2, 1.0])),
        "reduction": draw(st.sampled_from(["mean", "none", "sum"])),
    }


@pytest.mark.slow
@settings(max_examples=200)
@given(random_cases())
def test_torch_matches_the_reference_on_any_shapes_masks_and_ids(case):
    assert_same(SIDES["torch"](case), run_reference(case))


@pytest.mark.slow
@settings(max_examples=20)  # each one is compiled
@given(random_cases())
def test_jax_matches_the_reference_on_any_shapes_masks_and_ids(case):
    assert_same(SIDES["jax"](case), run_reference(case))


@both_sides
def test_micro_batches_add_up_to_the_whole_batch(run):
    case = CASES["label fallback"]()
    whole = run(case)
    shared = ("head", "embed", "proj")
    parts = [
        run(
            {k: v if k in shared else v[row] for k, v in case.items()},
            normalizer=whole["weight_sum"],
        )
        for row in range(2)
    ]
    for name in ("loss", "weight_sum", *shared):
        np.testing.assert_allclose(parts[0][name] + parts[1][name], whole[name], atol=1e-14)


@both_sides
@pytest.mark.parametrize("normalizer", [None, 0, 5.0])
def test_nothing_scored_gives_zeros(run, normalizer):
    results = run(CASES["nothing scored"](), normalizer=normalizer)
    assert not any(array.any() for array in results.values())


@both_sides
def test_100_000_low_precision_positions_give_the_mean_of_their_tile(run):
    tile = ordinary(batch=(10,))
    dtypes = dict.fromkeys(("hidden", "head", "embed", "proj", "weights"), np.float16)
    dtypes |= {"logp": ml_dtypes.bfloat16, "ids": np.int32, "mask": np.uint8}
    tile |= {name: tile[name].astype(dtype) for name, dtype in dtypes.items()}
    shared = ("head", "embed", "proj")
    tiled = {k: v if k in shared else np.concatenate([v] * 10_000) for k, v in tile.items()}
    actual, expected = run(tiled), run_reference(tile)
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert actual["weight_sum"] == pytest.approx(10_000 * expected["weight_sum"], rel=1e-5)
    for name in shared:
        np.testing.assert_allclose(actual[name], expected[name], atol=3e-4, err_msg=name)


@both_sides
def test_a_large_common_offset_loses_no_float32_precision(run):
    case = ordinary()
    case = {k: case[k] for k in ("ids", "logp", "tail_mass")} | {
        "hidden": np.zeros((2, 5, 1), np.float32),
        "head": np.zeros((13, 1), np.float32),
        "bias": np.arange(13, dtype=np.float32) / 4 + 10_000,
    }
    assert_same(run(case), run_reference(case), 1e-6)


@both_sides
def test_a_bias_of_minus_infinity_bans_a_token(run):
    case = ordinary(vocabulary=12)
    banned = case | {
        "head": np.pad(case["head"], ((0, 1), (0, 0))),
        "proj": np.pad(case["proj"], ((0, 1), (0, 0))),
        "bias": np.append(np.zeros(12), -np.inf),
    }
    actual, expected = run(banned), run_reference(case)
    np.testing.assert_allclose(actual["hidden"], expected["hidden"], atol=1e-12)
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-12)


@both_sides
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_nan_at_a_scored_position_shows_in_the_loss(run, divergence):
    case = ordinary()
    case["hidden"][0, 0, 0] = np.nan
    assert np.isnan(run(case, divergence=divergence)["loss"])


@both_sides
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ids", 13, r"teacher.ids holds 13 at position \[1, 2\].*\[0, 13\)"),
        ("ids", [0, 1, 2, -7], r"teacher.ids holds -7 at position \[1, 2\]"),
        ("labels", 13, r"labels is 13 at position \[1, 2\]"),
        ("labels", -1, r"labels is -1 at position \[1, 2\]"),
        ("previous", -1, r"previous is -1 at position \[1, 2\].*\[0, 7\)"),
        ("previous", 7, r"previous is 7 at position \[1, 2\]"),
        ("logp", 2.0, r"mass is .* at position \[1, 2\].*raw logits"),
        ("logp", np.nan, r"mass is nan at position \[1, 2\]"),
        ("tail_mass", -0.5, r"mass is .* at position \[1, 2\]"),
        ("weights", np.inf, r"weights is inf at position \[1, 2\]"),
        ("weights", -1, r"weights is -1.0 at position \[1, 2\]"),
        ("mask", 0.5, r"mask is 0.5 at position \[1, 2\]"),
    ],
)
def test_a_bad_value_is_named_with_its_position(run, name, value, message):
    case = ordinary()
    case["mask"] = case["mask"].astype(float)
    case[name][1, 2] = value
    with pytest.raises(ValueError, match=message):
        run(case)


@both_sides
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"head": np.ones((6, 13))}, ValueError, r"head must be \[V, D\].*kernel.T"),
        ({"head": np.ones((13, 7))}, ValueError, r"hidden has shape \[2, 5, 6\].*head \[V, D\]"),
        (
            {"labels": np.ones((2, 4), int)},
            ValueError,
            r"labels has shape \[2, 4\]; expected \[2, 5\]",
        ),
        ({"labels": np.ones((2, 5))}, TypeError, "labels has dtype float64; it must be integer"),
        ({"logp": np.ones((2, 5, 3))}, ValueError, r"teacher.logp has shape \[2, 5, 3\]"),
        ({"proj": np.ones((12, 3))}, ValueError, r"markov.proj has shape \[12, 3\]"),
        ({"weights": np.ones(2)}, ValueError, r"weights has shape \[2\]; it must broadcast"),
        ({"normalizer": np.array(0.0)}, ValueError, "normalizer is 0.0"),
        ({"normalizer": np.array(np.inf)}, ValueError, "normalizer is inf"),
        ({"tail_mass": None}, TypeError, "teacher.tail_mass is None"),
        ({"divergence": "KL"}, ValueError, "divergence is 'KL'; choose from"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
        ({"chunk_size": 2.5}, TypeError, "chunk_size is 2.5"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'; choose from"),
        ({"reduction": "none", "normalizer": np.array(2.0)}, ValueError, "has no divisor"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"logit_scale": np.ones(1)}, TypeError, "logit_scale is a .*Python number"),
    ],
)
def test_a_bad_argument_is_named(run, change, error, message):
    with pytest.raises(error, match=message):
        run(ordinary() | change)


@both_sides
def test_a_call_with_nothing_to_learn_is_refused(run):
    with pytest.raises(ValueError, match="teacher and labels are both None"):
        run({"hidden": np.ones((2, 3)), "head": np.ones((4, 3))})


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.uint32])
def test_small_and_unsigned_integers_index_a_larger_vocabulary(run, dtype):
    case = ordinary(vocabulary=100)
    for name in ("head", "proj", "embed"):
        case[name] = np.resize(case[name], (300, case[name].shape[1]))
    narrow = case | {
        name: case[name].astype(dtype) for name in ("ids", "labels", "previous", "mask")
    }
    assert_same(run(narrow, ce_weight=0.5), run_reference(case, ce_weight=0.5))
