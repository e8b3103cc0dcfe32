import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from jax_impl import training as jax_side
from jax_impl.distill import bucket_loss as jax_bucket_loss
from parity.twins.training import LEARNER, TWINS
from tests.helpers.vlm_in_jax import assert_same_step, assert_same_weights, jax_learner
from tests.helpers.vlm_problem import PLAIN, make_batch, rows_of, torch_learner
from torch_impl import training as torch_side
from torch_impl.distill import bucket_loss

both_sides = pytest.mark.parametrize(
    ("side", "array"),
    [(torch_side, torch.as_tensor), (jax_side, jnp.asarray)],
    ids=["torch", "jax"],
)
TOKENS = np.array([[1, 2, 3, 0], [2, -100, 1, 3]])
MASK = np.array([[1, 1, 0, 1], [0, 1, 1, 1]])
LOGITS = np.random.default_rng(0).normal(size=(2, 4, 5)).astype(np.float32)


@pytest.mark.optimized
@pytest.mark.parametrize("check", [check for twin in TWINS for check in twin.checks()], ids=str)
def test_both_sides_and_the_reference_agree_in_float64(check):
    report = check.run()
    report.raise_if_failed()
    assert report.judged_at == "float64"


@pytest.mark.slow
def test_the_learners_agree_under_the_harness():
    LEARNER.run().raise_if_failed()


@pytest.mark.slow
@pytest.mark.optimized
def test_fifty_whole_steps_agree_on_every_loss_weight_and_parameter(x64):
    in_torch, in_jax = torch_learner(), jax_learner()
    for step in range(50):
        batch = make_batch(step)
        report = in_torch.step(batch, stats=True)
        assert_same_step(
            in_jax.step([rows_of(batch, 2), rows_of(batch, 2, 6)], stats=True), report, 1e-8
        )
        assert_same_weights(in_jax.model, in_torch.model, 1e-8)
    assert len(set(report.balance.weights.values())) == 3
    assert in_jax.evaluate(batch) == pytest.approx(in_torch.evaluate(batch), rel=0, abs=1e-8)


@pytest.mark.slow
def test_a_frozen_part_stands_still_on_both_sides(x64):
    options = PLAIN | {"frozen": ["vision_encoder"]}
    in_torch, in_jax = (
        make(balanced=False, options=options) for make in (torch_learner, jax_learner)
    )
    before = {name: x.clone() for name, x in in_torch.model.state_dict().items()}
    for batch in map(make_batch, range(3)):
        assert_same_step(in_jax.step(batch, stats=True), in_torch.step(batch, stats=True), 1e-10)
    assert_same_weights(in_jax.model, in_torch.model, 1e-10, options)
    for name, x in in_torch.model.state_dict().items():
        assert torch.equal(x, before[name]) == name.startswith("vision_encoder")
    total = sum(x.numel() for x in before.values())
    assert (
        in_torch.model.parameter_counts()
        == in_jax.model.parameter_counts()
        == (total, 60, total - 60)
    )


@both_sides
def test_the_targets_are_the_next_marked_tokens(side, array):
    expected = [[2, -100, 0, -100], [-100, 1, 3, -100]]
    assert side.next_token_targets(array(TOKENS), array(MASK)).tolist() == expected
    assert side.next_token_targets(array(np.array([[1, 200]], np.uint8))).tolist() == [[200, -100]]


@both_sides
def test_the_token_loss_is_the_bucket_loss_without_a_teacher(side, array):
    logits = array(LOGITS)
    labels = side.next_token_targets(array(TOKENS), array(MASK))
    dense = side.token_loss(logits, array(TOKENS), array(MASK), z_weight=0.1)
    chunked = (bucket_loss if side is torch_side else jax_bucket_loss)(
        logits, array(np.eye(5, dtype=np.float32)), None, labels=labels, z_weight=0.1
    )
    for ours, theirs in zip(dense, chunked, strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.slow
@both_sides
def test_micro_batches_add_up_with_their_auxiliary_losses(side, array):
    batches = [
        {"tokens": array(TOKENS[n : n + 1]), "mask": array(MASK[n : n + 1])} for n in range(2)
    ]
    options = {"z_weight": 0.1, "aux_losses": [2.0, 1.0], "aux_weight": 0.5}
    normalizer = side.count_tokens(batches).normalizer
    parts = [
        side.token_loss(array(LOGITS[n : n + 1]), **batch, **options, normalizer=normalizer).loss
        for n, batch in enumerate(batches)
    ]
    whole = side.token_loss(array(LOGITS), array(TOKENS), array(MASK), **options)
    assert float(sum(parts)) == pytest.approx(float(whole.loss))


def test_what_is_not_predicted_may_hold_anything():
    spoiled, tokens = LOGITS.copy(), np.where(MASK, TOKENS, 999)
    spoiled[0, 1] = spoiled[:, 3] = spoiled[1, 0] = math.nan
    found = []
    for logits, ids in (LOGITS, TOKENS), (spoiled, tokens):
        leaf = torch.tensor(logits, requires_grad=True)
        torch_side.token_loss(leaf, torch.tensor(ids), torch.tensor(MASK), 0.1).loss.backward()
        found.append(
            (
                leaf.grad,
                jax.grad(lambda x, ids=ids: jax_side.token_loss(x, ids, MASK, 0.1).loss)(logits),
            )
        )
    np.testing.assert_equal(*map(np.array, found))
    assert np.isfinite(np.array(found)).all()


@both_sides
def test_a_large_offset_and_a_banned_token_cost_no_digits(side, array):
    logits = np.array([[[0, 1, -math.inf]] * 2], np.float32) + 1e6
    out = side.token_loss(array(logits), array(np.array([[0, 1]])))
    assert float(out.loss) == pytest.approx(math.log1p(math.exp(-1)), rel=1e-6)


@both_sides
@pytest.mark.parametrize("length", [0, 1])
def test_with_nothing_to_predict_both_sums_are_zero(side, array, length):
    out = side.token_loss(
        array(LOGITS[:, :length]), array(TOKENS[:, :length]), None, 0.1, [2.0], 1.0, 0
    )
    assert [float(x) for x in (out.loss, out.cross_entropy, out.z_loss, out.weight_sum)] == [0] * 4


@both_sides
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": np.where(TOKENS == 3, 5, TOKENS)}, r"tokens\[1, 3\] is 5"),
        ({"tokens": np.where(TOKENS == 0, -1, TOKENS)}, r"tokens\[0, 3\] is -1"),
        ({"tokens": TOKENS * 1.0}, "tokens has dtype float"),
        ({"logits": LOGITS[:, 1:]}, "logits has shape .* not shifted"),
        ({"mask": MASK[:, 1:]}, "mask has shape"),
        ({"z_weight": -1}, "z_weight is -1"),
        ({"aux_losses": [np.ones(2)]}, r"aux_losses\[0\] has shape"),
        ({"normalizer": 0}, "normalizer is 0"),
    ],
)
def test_bad_input_is_named(side, array, change, message):
    given = {"logits": LOGITS, "tokens": TOKENS, "mask": MASK} | change
    with pytest.raises((TypeError, ValueError), match=message):
        side.token_loss(
            **{k: array(x) if isinstance(x, np.ndarray) else x for k, x in given.items()}
        )


def test_when_compiled_a_bad_token_gives_nan():
    assert jnp.isnan(jax.jit(jax_side.token_loss)(LOGITS, TOKENS + 3).loss)
    compiled = torch.compile(torch_side.token_loss, backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor(LOGITS), torch.tensor(TOKENS + 3)).loss.isnan()


@both_sides
def test_the_counts_leave_out_padding_and_what_follows_it(side, array):
    attended = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0], [0, 0, 0, 0, 0]])
    batch = {"tokens": array(np.ones((3, 5), int)), "attention_mask": array(attended)}
    counts = side.count_tokens([batch, {"tokens": array(np.ones((1, 2), int))}])
    assert [float(x) for x in counts] == [6, 6, 2, 3, 2, 4]
    assert [float(x) for x in side.count_tokens(rows_of(batch, 0))] == [0] * 6


@pytest.mark.parametrize(
    ("decay", "midway"), [("cosine", 0.1 + 0.45 * 1.5), ("linear", 0.7), ("constant", 1)]
)
@pytest.mark.parametrize("warmup", [0, 4])
def test_the_schedules_agree_at_each_step_also_after_a_resume(x64, decay, midway, warmup):
    settings = {"steps": warmup + 6, "warmup": warmup, "decay": decay, "floor": 0.1}
    saved = None
    rates = []
    for _ in range(14):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
        scheduler = torch_side.warmup_decay(optimizer, **settings)
        if saved:
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        saved = optimizer.state_dict(), scheduler.state_dict()
    mirrored = jax.vmap(jax_side.warmup_decay(2.0, **settings))(jnp.arange(14, dtype=jnp.int32))
    np.testing.assert_allclose(mirrored, rates, rtol=1e-14)
    assert rates[: warmup + 1] == ([0.5, 1, 1.5, 2, 2] if warmup else [2])
    assert rates[warmup + 2] == pytest.approx(2 * midway)


@both_sides
def test_degrees_must_multiply_to_the_world_size(side, array):
    with pytest.raises(ValueError, match=r"multiply to 6 .*shard 2 .* tensor 3.* world size is 1"):
        side.Parallelism(shard=2, tensor=3).build_mesh()


@pytest.mark.parametrize("make", [torch_learner, jax_learner], ids=["torch", "jax"])
def test_a_loader_is_evaluated_whole_and_keys_that_are_not_read_are_named(make):
    learner = make(None, False, PLAIN)
    tokens = make_batch(0)["tokens"]
    loader = torch_side.SeededLoader([{"tokens": row} for row in tokens], 3)
    assert learner.evaluate(loader) == pytest.approx(learner.evaluate({"tokens": tokens}))
    for key, advice in {"labels": "add 'mask'", "pixel_values": "call it 'images'"}.items():
        with pytest.raises(ValueError, match=f"'{key}' would not be read.*{advice}"):
            learner.evaluate({"tokens": tokens, key: tokens})


def test_a_learner_says_what_it_needs_of_another_model():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"Linear, which lacks training_step.*VisionLanguageModel"):
        torch_side.Learner(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match="lacks training_step, trainable"):
        jax_side.Learner(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.sgd(0.1))
