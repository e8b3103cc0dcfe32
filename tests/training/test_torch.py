import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers.tiny_models import base_model
from tests.helpers.vlm_problem import (
    MODEL,
    make_batch,
    rows_of,
    torch_learner,
    torch_model,
    without_images,
)
from torch_impl.models import SlabVLM
from torch_impl.training import (
    Decoded,
    Learner,
    VisionLanguageModel,
    build,
    load_weights,
    materialize,
)


class BagOfPatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 11)
        self.drop = nn.Dropout()
        self.router = nn.Parameter(torch.ones(2))

    def forward(self, tokens, attention_mask, prefix, prefix_mask):
        logits = self.embed(tokens) + (prefix * prefix_mask[..., None]).sum(1, keepdim=True)
        return Decoded(self.drop(logits), aux_losses=self.router.square().unbind())


class Own(VisionLanguageModel):
    def __init__(self, **options):
        super().__init__(
            nn.Flatten(2), nn.Linear(16, 11), BagOfPatches(), frame_shape=(1, 4, 4), **options
        )
        self.calls = []

    def on_train_start(self):
        self.calls.append("start")

    def on_after_backward(self):
        self.calls.append(("backward", self.language_model.router.grad.tolist()))
        self.language_model.router.grad.fill_(2)

    def on_before_zero_grad(self):
        self.calls.append(("stepped", self.language_model.router.tolist()))


def test_a_users_own_parts_train_and_the_hooks_come_in_order():
    model = Own(aux_weight=0.25)
    learner = Learner(model, torch.optim.SGD(model.parameters(), 0.5))
    assert learner.step(make_batch(0)).metrics["aux_loss"] == 2
    learner.step(without_images(make_batch(1)))
    assert model.calls == [
        "start",
        ("backward", [0.5] * 2),
        ("stepped", [0] * 2),
        ("backward", [0] * 2),
        ("stepped", [-1] * 2),
    ]
    assert all(param.grad is None for param in model.parameters())
    assert learner.evaluate(make_batch(0)) == learner.evaluate(make_batch(0))
    assert model.language_model.drop.training


def test_each_part_has_its_own_rate():
    model = Own(lr_scales={"projector": 0.25, "vision_encoder": 3})
    groups = model.configure_optimizer(lr_scales={"bias": 2}).param_groups
    scales = {name: group["lr_scale"] for group in groups for name in group["param_names"]}
    assert sorted(scales.items()) == [
        ("language_model.embed.weight", 1),
        ("language_model.router", 1),
        ("projector.bias", 0.5),
        ("projector.weight", 0.25),
    ]
    with pytest.raises(ValueError, match="did you mean 'vision_encoder'"):
        Own(frozen=["vision"])


def test_padding_absent_frames_and_neighbours_change_nothing():
    model, batch = torch_model(), make_batch(0)
    length = batch["attention_mask"][0].sum()
    bare = {"tokens": batch["tokens"][:1, :length], "images": batch["images"][:1]}
    video = np.stack([np.full_like(batch["images"], math.nan), batch["images"]], 1)
    padded = {"images": video, "image_mask": np.array([[0, 1]] * 6)}
    padded["tokens"] = np.pad(batch["tokens"], ((0, 0), (2, 0)), constant_values=999)
    padded["attention_mask"] = np.pad(batch["attention_mask"], ((0, 0), (2, 0)))
    assert_close(model.decode(padded).logits[0, 2 : 2 + length], model.decode(bare).logits[0])
    model.training_step(padded).loss.backward()
    assert all(param.grad.isfinite().all() for param in model.parameters())


def test_no_logit_depends_on_a_later_token():
    model, batch = torch_model(), make_batch(0)
    changed = batch | {"tokens": np.where(np.arange(7) < 2, batch["tokens"], 0)}
    assert_close(model.decode(changed).logits[:, :2], model.decode(batch).logits[:, :2])


@pytest.mark.parametrize("balanced", [False, True])
def test_a_step_that_is_not_finite_changes_nothing(balanced):
    learner = torch_learner(None, balanced)
    clean = torch_learner(None, balanced)
    spoiled = make_batch(1)
    spoiled["images"][:] = math.inf
    with pytest.raises(ValueError, match="tokens"):
        learner.step([make_batch(0), spoiled])
    assert learner.step(make_batch(2)).metrics == clean.step(make_batch(2)).metrics
    assert_close(learner.model.state_dict(), clean.model.state_dict(), rtol=0, atol=0)


def test_a_step_without_a_token_is_finite():
    assert torch_learner().step(rows_of(make_batch(0), 0)).metrics["loss"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": np.zeros((6, 4, 4, 1))}, "channels first"),
        ({"images": np.zeros((6, 1, 4, 4), np.uint8)}, "images has dtype uint8"),
        ({"images": np.zeros((5, 1, 4, 4))}, "images has shape"),
        ({"image_mask": np.ones(2)}, "image_mask has shape"),
        ({"tokens": np.full((6, 7), 11)}, "tokens holds 11"),
        ({"teacher_logp": None}, "no 'teacher_logp'"),
    ],
)
def test_a_bad_batch_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        torch_learner().step(make_batch(0) | change)


def test_bfloat16_trains_and_the_default_dtype_survives_an_error():
    model = build(lambda: SlabVLM(**MODEL), dtype=torch.bfloat16)
    loss = Learner(model, model.configure_optimizer()).step(make_batch(0)).metrics["loss"]
    assert loss == pytest.approx(model.float().training_step(make_batch(0)).loss.item(), rel=0.02)
    with pytest.raises(TypeError, match="did you mean 'width'"):
        build(lambda: SlabVLM(5, widht=8), dtype=torch.bfloat16)
    assert torch.get_default_dtype() == torch.float32


def test_from_the_meta_device_rotary_frequencies_and_ties_come_back():
    whole = base_model(tie_word_embeddings=True)
    model = materialize(build(lambda: base_model(tie_word_embeddings=True), device="meta"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.norm.weight.isnan().all()
    load_weights(model, whole.state_dict())
    tokens = torch.arange(9)[None]
    assert torch.equal(model(tokens).logits, whole(tokens).logits)
    with pytest.raises(ValueError, match="would erase it"):
        materialize(model)


def test_a_buffer_that_cannot_be_rebuilt_is_named():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            for name in "kept", "lost":
                self.register_buffer(name, torch.arange(3), persistent=False)

        def reset_buffers(self):
            self.kept.copy_(torch.arange(3))

    with pytest.raises(ValueError, match=r"cannot be rebuilt: 0\.lost;"):
        materialize(build(lambda: nn.Sequential(Table()), device="meta"))


def test_loading_lists_what_does_not_match_and_is_all_or_nothing():
    model = nn.Linear(2, 2)
    weights = {
        "weight": torch.ones(2, 2),
        "old": torch.ones(1),
        "_extra_state": {},
        "a._extra_state": None,
    }
    with pytest.raises(ValueError, match=r"bias has shape \[3\] in the weights"):
        load_weights(model, weights | {"bias": torch.ones(3)})
    assert (model.weight != 1).all()
    assert load_weights(model, weights) == (["bias"], ["old"])
    assert (model.weight == 1).all()


@pytest.mark.parametrize("frozen", [(), ["vision_encoder"]], ids=str)
def test_running_statistics_see_only_the_shown_frames_of_sound_steps_and_of_unfrozen_parts(frozen):
    norm = nn.BatchNorm2d(1, momentum=1.0)
    parts = nn.Sequential(norm, nn.Flatten(2)), nn.Linear(16, 11), BagOfPatches()
    model = VisionLanguageModel(*parts, frame_shape=(1, 4, 4), frozen=frozen).train()
    learner = Learner(model, model.configure_optimizer())
    batch = make_batch(0)
    batch["image_mask"][0] = False
    learner.step(batch)
    learner.step(without_images(batch))
    with pytest.raises(ValueError, match="not finite"):
        learner.step(batch | {"images": batch["images"] * math.nan})
    assert norm.running_mean.item() == pytest.approx(
        0 if frozen else batch["images"][batch["image_mask"]].mean()
    )


def test_a_leftover_gradient_is_dropped_and_one_that_a_hook_spoils_is_refused():
    learner, clean = torch_learner(), torch_learner()
    learner.model.on_after_backward = lambda: learner.model.projector.up.bias.grad.fill_(math.nan)
    with pytest.raises(ValueError, match=r"gradient of projector\.up\.bias"):
        learner.step(make_batch(1))
    del learner.model.on_after_backward
    learner.model.training_step(make_batch(1)).loss.backward()
    for one in learner, clean:
        one.step(make_batch(0))
    assert_close(learner.model.gradients, clean.model.gradients, rtol=0, atol=0)
    assert learner.balancer.state_dict() == clean.balancer.state_dict()


@pytest.mark.slow
def test_the_model_is_compiled_in_place_and_not_wrapped():
    model, graphs = Own(), []
    with pytest.raises(TypeError, match=r"model\.compile"):
        Learner(torch.compile(model), model.configure_optimizer())
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    Learner(model, model.configure_optimizer()).step(make_batch(0))
    assert graphs
