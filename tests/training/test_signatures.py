"""The keyword arguments that the models spell out are those of the settings and the optimizers."""

import dataclasses
import inspect

import pytest
from flax import nnx

import jax_impl.models
import jax_impl.optim
import jax_impl.training
import torch_impl.models
import torch_impl.optim
import torch_impl.training
from twinspec.models import VLMSettings
from twinspec.training import TrainingSettings

SIZES = {"width": 12, "slabs": 1, "heads": 3, "image_size": 6, "channels": 2, "patch": 3}
SIZES |= {"vision_width": 5, "memory": True, "memory_chunk": 7}
TRAINING = {"frozen": ["projector"], "lr_scales": {"language_model": 2}}
TRAINING |= {"z_weight": 0.1, "aux_weight": 0.2}


def torch_model(**options):
    return torch_impl.models.SlabVLM(9, **options)


def jax_model(**options):
    return nnx.eval_shape(lambda: jax_impl.models.SlabVLM(9, rngs=nnx.Rngs(0), **options))


each_side = pytest.mark.parametrize("make", [torch_model, jax_model])


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {x.name: x.default for x in parameters if x.default is not x.empty}


@each_side
def test_every_setting_reaches_the_model_and_keeps_its_default(make):
    assert {"vocabulary", *SIZES} == {x.name for x in dataclasses.fields(VLMSettings)}
    assert set(TRAINING) == {x.name for x in dataclasses.fields(TrainingSettings)}
    for sizes, training in ({}, {}), (SIZES, TRAINING):
        model = make(**sizes, **training)
        assert model.settings == VLMSettings(vocabulary=9, **sizes)
        assert model.training_settings == TrainingSettings(**training)


@each_side
def test_a_mistyped_setting_is_named(make):
    with pytest.raises(TypeError, match="no option 'z_wieght'; did you mean 'z_weight'"):
        make(z_wieght=1)


@pytest.mark.parametrize(
    ("side", "optimizer"),
    [
        (torch_impl.training, torch_impl.optim.SlabAdamW),
        (jax_impl.training, jax_impl.optim.slab_adamw),
    ],
)
def test_configure_optimizer_has_every_option_of_the_optimizer(side, optimizer):
    expected = defaults(optimizer) | {"rules": None}
    assert defaults(side.VisionLanguageModel.configure_optimizer) == expected


def test_configure_optimizer_passes_every_option_on(monkeypatch):
    options = {"lr": 0.1, "weight_decay": 0.2, "betas": (0.3, 0.4), "eps": 0.5}
    options |= {"rules": torch_impl.optim.SLAB_RULES, "lr_scales": {"attn": 2}}
    options |= {"warmup": {"mlp": 3}, "freeze": {"head": 4}}
    for make, module, name, extra in (
        (torch_model, torch_impl.training._base, "SlabAdamW", {"stats_every": 5}),
        (jax_model, jax_impl.training._base, "slab_adamw", {}),
    ):
        monkeypatch.setattr(module, name, inspect.signature(getattr(module, name)).bind)
        passed = make().configure_optimizer(**options, **extra).arguments
        assert dict(list(passed.items())[1:]) == options | extra
