import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_impl.models import SlabVLM
from jax_impl.training import Decoded, Learner, VisionLanguageModel, load_weights
from tests.helpers.vlm_problem import MODEL, PLAIN, make_batch


class BagOfPatches(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 11, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(11, rngs=rngs)
        self.router = nnx.Param(jnp.ones(2))

    def __call__(self, tokens, attention_mask, prefix, prefix_mask):
        logits = self.embed(tokens) + (prefix * prefix_mask[..., None]).sum(1, keepdims=True)
        return Decoded(self.drop(self.norm(logits)), aux_losses=list(self.router[...] ** 2))


class Own(VisionLanguageModel):
    def __init__(self, seed=0, **options):
        rngs = nnx.Rngs(seed)
        parts = (
            (lambda frames: frames.reshape(-1, 1, 16)),
            nnx.Linear(16, 11, rngs=rngs),
            BagOfPatches(rngs),
        )
        super().__init__(*parts, frame_shape=(1, 4, 4), **options)
        self.starts = nnx.Variable(jnp.array(0))
        self.latest = nnx.Variable(jnp.zeros(2))

    def on_train_start(self):
        self.starts[...] += 1

    def on_after_backward(self, grads):
        return jax.tree.map(lambda x: 4 * x, grads)

    def on_before_zero_grad(self, grads):
        self.latest[...] = self.language_model.router[...] - 1


def test_a_users_own_parts_train_with_their_hooks_and_a_frozen_one_stands_still():
    model = Own(aux_weight=0.25, frozen=["projector"])
    before = model.projector.kernel[...]
    learner = Learner(
        model,
        optax.chain(
            optax.masked(
                optax.add_decayed_weights(1.0), lambda p: jax.tree.map(lambda x: x.ndim == 2, p)
            ),
            optax.sgd(0.5),
        ),
    )
    for _ in range(2):
        learner.step(make_batch(0))
    assert (
        model.starts[...],
        model.language_model.router[...].tolist(),
        model.latest[...].tolist(),
    ) == (1, [0, 0], [-1, -1])
    assert (model.projector.kernel[...] == before).all()
    assert model.language_model.norm.mean[...].any()
    assert learner.evaluate(make_batch(0)) == learner.evaluate(make_batch(0))


def test_dropout_differs_at_each_step_and_goes_on_after_a_resume(tmp_path):
    whole, resumed = (Learner(Own(seed), optax.sgd(0.0)) for seed in (0, 1))
    first = whole.step(make_batch(0)).metrics
    whole.save(tmp_path)
    resumed.resume(tmp_path)
    assert first != whole.step(make_batch(0)).metrics == resumed.step(make_batch(0)).metrics


def test_a_step_that_is_not_finite_changes_nothing():
    learner, batch = Learner(Own(), optax.adam(0.1)), make_batch(0)
    before = learner.model.projector.kernel[...]
    with pytest.raises(ValueError, match=r"at step 0, the loss .*tokens"):
        learner.step(batch | {"images": batch["images"] * math.inf})
    assert (learner.model.projector.kernel[...] == before).all()
    assert learner.steps == 0


def test_bfloat16_keeps_its_dtype_and_gives_a_float32_loss():
    def step():
        model = SlabVLM(**MODEL, rngs=nnx.Rngs(0), param_dtype=jnp.bfloat16)
        return model.decode(make_batch(0)).logits, model.training_step(make_batch(0)).loss

    assert [x.dtype for x in jax.eval_shape(step)] == [jnp.bfloat16, jnp.float32]


def test_loading_lists_what_does_not_match_and_is_all_or_nothing():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    weights = {"kernel": np.ones((2, 2)), "old": np.ones(1), "a._extra_state": None}
    with pytest.raises(ValueError, match=r"bias has shape \[3\] in the weights"):
        load_weights(model, weights | {"bias": np.ones(3)})
    assert (model.kernel[...] != 1).all()
    assert load_weights(model, weights) == (["bias"], ["old"])
    assert (model.kernel[...] == 1).all()


def test_a_change_of_mode_reaches_the_step_and_a_frozen_part_keeps_its_statistics():
    frozen, switched = (
        Learner(Own(frozen=parts), optax.sgd(0.0)) for parts in (["language_model"], [])
    )
    switched.model.eval()
    assert frozen.step(make_batch(0)).metrics == switched.step(make_batch(0)).metrics
    assert not frozen.model.language_model.norm.mean[...].any()


def test_a_folder_that_orbax_cannot_read_back_is_refused(tmp_path):
    with pytest.raises(ValueError, match="use another folder"):
        Learner(Own(), optax.sgd(0.1)).save(tmp_path / "run[1]")


@pytest.mark.slow
def test_an_optimizer_that_reads_the_loss_gets_it():
    optimizer = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    learner = Learner(SlabVLM(**PLAIN, rngs=nnx.Rngs(0)), optimizer)
    loss = learner.step(make_batch(0)).metrics["loss"]
    assert optax.tree.get(learner.optimizer_state, "best_value") == pytest.approx(loss)


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, frames):
        return self.norm(frames.reshape(len(frames), 1, 16))


@pytest.mark.slow
def test_batch_norm_sees_no_hidden_frame_and_every_micro_batch():
    def run(*batches):
        model = Own()
        model.vision_encoder = nnx.data(Normed())
        loss = Learner(model, optax.sgd(0.1)).step(list(batches)).metrics["loss"]
        return loss, np.asarray(model.vision_encoder.norm.mean[...])

    images = np.random.default_rng(0).normal(10, size=(2, 1, 1, 4, 4)).astype("f4")
    text, mean = {"tokens": np.array([[1, 2], [3, 0]])}, images.mean(0).ravel()
    hidden = {"images": images.repeat(2, 1), "image_mask": np.array([[1, 0], [1, 0]])}
    batch = text | {"images": images}
    assert run(text | hidden)[0] == pytest.approx(run(batch)[0], rel=1e-4)
    for batches, share in ([text | hidden], 0.5), ([batch, text], 0.5), ([batch, batch], 0.75):
        np.testing.assert_allclose(run(*batches)[1], share * mean, rtol=1e-5)
