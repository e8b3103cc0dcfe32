"""`Learner.save` and `resume`, on both sides."""

import json
import random
import signal
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jax_impl import training as jax_training
from tests.helpers import interruptions
from tests.helpers.disk import full_disk
from tests.helpers.vlm_in_jax import jax_learner
from tests.helpers.vlm_problem import PLAIN, make_batch, metrics, torch_learner
from torch_impl import training
from twinspec.training import CheckpointFolder

SETTINGS = {"lr": 0.01, "sizes": (1, 2)}


@pytest.fixture(params=[torch_learner, jax_learner], ids=["torch", "jax"])
def make(request):
    return lambda **changes: request.param(**{"balanced": False, "options": PLAIN} | changes)


def save_steps(learner, folder, *steps):
    for learner.steps in steps:
        learner.save(folder, SETTINGS)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def largest_file(folder):
    return max(
        (path for path in (folder / "arrays").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "a flipped bit": lambda folder: flip_a_bit(largest_file(folder)),
    "a cut file": lambda folder: largest_file(folder).write_bytes(b""),
    "a missing file": lambda folder: largest_file(folder).unlink(),
    "a changed manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
    "a cut manifest": lambda folder: (folder / "manifest.json").write_text("{"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


def test_a_run_may_save_its_step_again_but_another_run_may_not(make, tmp_path):
    first, resumed, other = make(), make(), make()
    path = first.save(tmp_path)
    assert resumed.resume(tmp_path)
    for learner in first, resumed:
        assert learner.save(tmp_path, {"saved by": id(learner)}) == path
    assert [x.name for x in tmp_path.iterdir()] == [path.name]
    path.rename(path.with_suffix(".replaced"))  # as a kill between the two renames leaves it
    assert first.resume(tmp_path, {"saved by": id(resumed)})
    assert [first.save(tmp_path)] == list(tmp_path.iterdir()) == [path]
    manifest = (path / "manifest.json").read_bytes()
    with pytest.raises(ValueError, match="is there already"):
        other.save(tmp_path)
    assert (path / "manifest.json").read_bytes() == manifest


def test_only_the_last_are_kept_and_none_is_overwritten(make, tmp_path):
    learner = make()
    assert not learner.resume(tmp_path / "new")
    (tmp_path / "notes.txt").touch()
    save_steps(learner, tmp_path, 1, 2, 10)
    with pytest.raises(ValueError, match="step-00000010 is there already"):
        save_steps(learner, tmp_path, 3)
    assert names(tmp_path) == ["notes.txt", "step-00000002", "step-00000010"]
    assert learner.resume(tmp_path, SETTINGS)
    assert learner.steps == 10


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_set_aside_unless_it_is_the_only_one(
    make, tmp_path, damage
):
    learner = make()
    save_steps(learner, tmp_path, 1, 2)
    DAMAGES[damage](tmp_path / "step-00000002")
    with pytest.warns(
        UserWarning, match="step-00000002 is damaged: .* resuming from step-00000001"
    ):
        learner.resume(tmp_path, SETTINGS)
    assert learner.steps == 1
    DAMAGES[damage](tmp_path / "step-00000001")
    with pytest.raises(ValueError, match=r"step-00000001 is damaged: .* no whole one"):
        learner.resume(tmp_path, SETTINGS)
    assert [name[:13] for name in names(tmp_path)] == ["damaged-step-", "step-00000001"]


def test_a_full_disk_keeps_the_last_good_checkpoint(make, tmp_path):
    learner = make()
    save_steps(learner, tmp_path, 1)
    with (
        pytest.raises(
            OSError, match=r"step 2 could not be saved.*MiB free.*step-00000001, is kept"
        ),
        full_disk(),
    ):
        save_steps(learner, tmp_path, 2)
    assert names(tmp_path) == ["step-00000001"]
    save_steps(learner, tmp_path, 2)


def test_another_run_is_refused_with_the_difference(make, tmp_path):
    save_steps(make(), tmp_path, 1)
    with pytest.raises(ValueError, match=r"lr was 0.01 and is now 0.02"):
        make().resume(tmp_path, SETTINGS | {"lr": 0.02})
    with pytest.raises(ValueError, match=r"was .*\[.*11.*\], and is now .*\[.*12.*\]"):
        make(options=PLAIN | {"vocabulary": 12}).resume(tmp_path, SETTINGS)
    with pytest.raises(ValueError, match="the setting heads was 2, and is now 1"):
        make(options=PLAIN | {"heads": 1}).resume(tmp_path, SETTINGS)
    with pytest.raises(ValueError, match="pass the one that holds step-N"):
        make().resume(tmp_path / "step-00000001", SETTINGS)
    with pytest.raises(ValueError, match="the balancer was absent"):
        make(balanced=True).resume(tmp_path, SETTINGS)


def test_a_linked_checkpoint_is_resumed_from_and_outlives_its_link(tmp_path):
    learner, folder = torch_learner(), tmp_path / "new"
    saved = learner.save(tmp_path / "old", SETTINGS)
    folder.mkdir()
    (folder / saved.name).symlink_to(saved)
    assert learner.resume(folder, SETTINGS)
    save_steps(learner, folder, 1, 2, 3)
    assert names(folder) == ["step-00000002", "step-00000003"]
    assert learner.resume(tmp_path / "old", SETTINGS)


def test_the_other_sides_checkpoint_is_refused(tmp_path):
    torch_learner().save(tmp_path)
    with pytest.raises(ValueError, match="saved by the torch side"):
        jax_learner().resume(tmp_path)


def test_a_manifest_that_an_editor_has_saved_again_still_reads(tmp_path):
    manifest = torch_learner().save(tmp_path) / "manifest.json"
    text = json.dumps(json.loads(manifest.read_text()), indent=4, sort_keys=True)
    manifest.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    assert torch_learner().resume(tmp_path)


@pytest.mark.parametrize(
    "optimize",
    [
        lambda model: model.configure_optimizer(0.01, freeze={"projector": 3}),
        lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    ],
    ids=["a part that thaws later", "SGD"],
)
def test_a_resumed_run_equals_an_uninterrupted_one_with_its_random_state_and_data(
    tmp_path, optimize
):
    def start():
        plain = torch_learner()
        plain.model.projector.requires_grad_(False)
        plain.model.vision_encoder.register_forward_hook(
            lambda *call: torch.dropout(call[2], 0.5, True)
        )
        optimizer = optimize(plain.model)
        loader = training.SeededLoader(range(4), 1, collate=lambda seeds: make_batch(seeds[0]))
        scheduler = training.warmup_decay(optimizer, steps=6, warmup=1)
        return training.Learner(
            plain.model, optimizer, scheduler, balancer=plain.balancer, loader=loader
        )

    def run(learner, steps):
        found = [metrics(learner.step(next(iter(learner.loader)))) for _ in range(steps)]
        return found, random.random(), np.random.rand()  # noqa: NPY002

    whole = start()
    run(whole, 2)
    whole.save(tmp_path)
    expected, resumed = run(whole, 4), start()
    resumed.resume(tmp_path)
    assert run(resumed, 4) == expected


def during_the_write(monkeypatch, learner, action):
    arrays = type(learner._arrays())
    write = arrays.write

    def once(self, path):
        monkeypatch.setattr(arrays, "write", write)
        write(self, path)
        action()

    monkeypatch.setattr(arrays, "write", once)


def test_a_second_writer_is_refused_during_a_save_and_between_saves(make, tmp_path, monkeypatch):
    first, second = make(), make()

    def intrude():
        with pytest.raises(ValueError, match="another run is saving"):
            save_steps(second, tmp_path, 5)

    during_the_write(monkeypatch, first, intrude)
    save_steps(first, tmp_path, 1)
    assert second.resume(tmp_path, SETTINGS)
    save_steps(second, tmp_path, 2)
    with pytest.raises(ValueError, match="step-00000002 is there already"):
        save_steps(first, tmp_path, 3)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_save_unless_repeated_and_the_next_save_works(
    make, tmp_path, monkeypatch, presses
):
    learner, before = make(), signal.signal(signal.SIGINT, signal.default_int_handler)
    during_the_write(
        monkeypatch, learner, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(presses)]
    )
    with pytest.raises(KeyboardInterrupt):
        save_steps(learner, tmp_path, 1)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (tmp_path / "step-00000001").exists() == (presses == 1)
    save_steps(learner, tmp_path, 2)
    assert not [name for name in names(tmp_path) if not name.startswith("step-")]
    assert make().resume(tmp_path, SETTINGS)


def test_a_run_that_is_interrupted_just_after_publishing_can_save_again(
    make, tmp_path, monkeypatch
):
    learner = make()
    save_steps(learner, tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointFolder, "_prune", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            save_steps(learner, tmp_path, 2)
    save_steps(learner, tmp_path, 3)
    assert names(tmp_path) == ["step-00000002", "step-00000003"]


def test_a_modules_extra_state_resumes_with_keys_that_a_new_one_lacks(tmp_path):
    class Counting(torch.nn.Linear):
        seen = None

        def get_extra_state(self):
            return {"seen": self.seen or {}}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    def learner():
        parts = torch.nn.Flatten(), torch.nn.Identity(), Counting(1, 1)
        model = training.VisionLanguageModel(*parts, frame_shape=(1, 1, 1))
        return training.Learner(model, model.configure_optimizer())

    first, resumed = learner(), learner()
    first.model.language_model.seen = {"n": 1}
    first.save(tmp_path)
    resumed.resume(tmp_path)
    assert resumed.model.language_model.seen == {"n": 1}


class Holder(nnx.Module):
    def __init__(self, value, dtype=jnp.float32):
        self.embed = nnx.Embed(4, 4, param_dtype=dtype, rngs=nnx.Rngs(0))
        self.held = nnx.Variable(value)

    def __call__(self, tokens, *_):
        return self.embed(tokens)


def holder_learner(value, dtype=jnp.float32):
    parts = nnx.Sequential(), nnx.Sequential(), Holder(value, dtype)
    model = jax_training.VisionLanguageModel(*parts, frame_shape=(1, 1, 4))
    return jax_training.Learner(model, model.configure_optimizer())


@pytest.mark.parametrize("value", [np.arange(1.0, 4), 3])
def test_a_jax_variable_that_starts_on_the_host_resumes(tmp_path, value):
    first, resumed = holder_learner(value), holder_learner(0 * value)
    first.step({"tokens": np.ones((1, 3), int)})
    first.save(tmp_path)
    assert resumed.resume(tmp_path)
    np.testing.assert_array_equal(resumed.model.language_model.held.get_value(), value)


def test_a_jax_checkpoint_with_16_bit_moments_resumes_with_wide_ones(tmp_path):
    def second_moment(learner):
        return jax.tree.leaves(learner.optimizer_state)[-1]

    old, resumed = holder_learner(0, jnp.bfloat16), holder_learner(0, jnp.bfloat16)
    old.optimizer_state = jax.tree.map(
        lambda x: (x + 0.5).astype(jnp.bfloat16) if x.ndim else x, old.optimizer_state
    )
    old.save(tmp_path)
    assert resumed.resume(tmp_path)
    np.testing.assert_array_equal(second_moment(resumed), np.full((4, 4), 0.5, "f4"), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["torch", "jax"])
def test_random_interruptions_lose_nothing_and_publish_nothing_damaged(side, tmp_path):
    assert interruptions.interrupt(side, 8, tmp_path).keys() >= set(interruptions.KINDS)
    assert list(tmp_path.glob("step-*"))


def test_a_changed_learning_rate_is_not_silently_replaced(tmp_path):
    def learner(lr):
        model = interruptions.new_learner("torch").model
        return training.Learner(model, model.configure_optimizer(lr))

    learner(1e-3).save(tmp_path)
    with pytest.raises(ValueError, match=r"lr of group 0 was 0\.001 and is now 1e-05"):
        learner(1e-5).resume(tmp_path)
