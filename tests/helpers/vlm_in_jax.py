"""The JAX side of `vlm_problem`, from torch's initial weights."""

import jax
import numpy as np
import pytest
from flax import nnx

import parity
from jax_impl import balance, training
from jax_impl.models import SlabVLM
from tests.helpers.vlm_problem import LR, METHOD, MODEL, SCHEDULE, TERMS, metrics, torch_model


def jax_model(options=MODEL, kind=SlabVLM):
    outline = nnx.eval_shape(lambda: kind(**options, rngs=nnx.Rngs(0), param_dtype=float))
    blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), outline)
    return parity.copy_weights(torch_model(options), blank)


def jax_learner(mesh=None, balanced=True, options=MODEL, loader=None):
    model = training.parallelize(jax_model(options), mesh)
    optimizer = model.configure_optimizer(training.warmup_decay(LR, **SCHEDULE))
    balancer = balance.Balancer(TERMS[: 2 + options["memory"]], *METHOD) if balanced else None
    return training.Learner(model, optimizer, balancer=balancer, mesh=mesh, loader=loader)


def assert_same_step(in_jax, in_torch, tolerance):
    assert metrics(in_jax) == pytest.approx(metrics(in_torch), rel=0, abs=tolerance)


def assert_same_weights(model, in_torch, tolerance, options=MODEL):
    gather = jax.experimental.multihost_utils.process_allgather
    copy = parity.copy_weights(
        jax.tree.map(lambda x: jax.device_put(gather(x, tiled=True)), model), torch_model(options)
    )
    for name, expected in in_torch.state_dict().items():
        np.testing.assert_allclose(
            copy.state_dict()[name], expected, rtol=0, atol=tolerance, err_msg=name
        )
