"""The token loss and the reference model: in torch, in JAX and by hand."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_impl.models
import jax_impl.training
import torch_impl.models
import torch_impl.training
from parity import Check, Constant, Twin
from parity.twins.training import reference
from parity.twins.training.learner import compare_learners
from twinspec.models import VLMSettings

_SIZES: dict[str, Any] = {"vocabulary": 7, "width": 8, "heads": 2, "vision_width": 4}
_SIZES |= {"image_size": 4, "patch": 2, "channels": 2}
_FLAX_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}


def _token_loss(side: Any, case: dict[str, Any]) -> dict[str, Any]:
    return dict(side.token_loss(**case)._asdict())


def _token_case(kept: float = 0.7, normalizer: float | None = None) -> dict[str, Any]:
    random = np.random.default_rng(0)
    tokens = random.integers(0, 9, (3, 6))
    tokens[1, 3] = -100
    arrays = {
        "logits": 3 * random.normal(size=(3, 6, 9)),
        "tokens": tokens,
        "mask": random.random((3, 6)) < kept,
    }
    aux_losses = [np.array(0.3), np.array(-1.2), np.array(2.0)]
    return arrays | {
        "z_weight": 0.1,
        "aux_losses": aux_losses,
        "aux_weight": 0.4,
        "normalizer": normalizer,
    }


def _empty_torch_model() -> Any:
    return torch_impl.training.build(lambda: torch_impl.models.SlabVLM(**_SIZES), device="meta")


def _logits_in_torch(params: dict[str, Any], batch: dict[str, Any]) -> Any:
    model = _empty_torch_model()
    for name, value in params.items():
        owner, _, field = name.rpartition(".")
        model.get_submodule(owner)._parameters[field] = value  # as it is, with its graph
    return model.decode(batch).logits * batch["attention_mask"][..., None]


@jax.jit
def _logits_in_jax(params: dict[str, Any], batch: dict[str, Any]) -> Any:
    dtype = jnp.result_type(*params.values())  # `nnx.Embed` casts to the dtype it was built with
    model = nnx.eval_shape(
        lambda: jax_impl.models.SlabVLM(**_SIZES, rngs=nnx.Rngs(0), param_dtype=dtype)
    )
    for (*owner, field), param in nnx.to_flat_state(nnx.state(model)):
        value = params[".".join(map(str, (*owner, _FLAX_NAMES.get(str(field), field))))]
        param.set_value(value.T if field == "kernel" else value)
    return jnp.where(batch["attention_mask"][..., None], model.decode(batch).logits, 0)


def _model_case() -> tuple[Any, ...]:
    """Video with an absent frame, a row without one, and padding on either side."""
    random = np.random.default_rng(0)
    model = _empty_torch_model()
    params = {name: random.normal(0, 0.5, x.shape) for name, x in model.named_parameters()}
    return params, {
        "tokens": random.integers(0, 7, (3, 5)),
        "attention_mask": np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 1, 0, 0]], bool),
        "images": Constant(random.normal(size=(3, 2, 2, 4, 4))),
        "image_mask": np.array([[1, 1], [0, 1], [0, 0]], bool),
    }


LEARNER = Check("training/learner", compare_learners)

TWINS = [
    Twin(
        "training/token loss",
        partial(_token_loss, torch_impl.training),
        partial(_token_loss, jax_impl.training),
        {
            "mean": _token_case,
            "normalizer": partial(_token_case, normalizer=23.0),
            "no token": partial(_token_case, 0),
        },
        reference.token_loss_by_hand,
    ),
    Twin(
        "training/model",
        _logits_in_torch,
        _logits_in_jax,
        [_model_case],
        partial(reference.logits_by_hand, VLMSettings(**_SIZES)),
    ),
]
