"""Runs any version of the bucket loss on a NumPy case, without going through the harness."""

import jax
import numpy as np
import torch

from jax_impl.distill import bucket_loss as jax_loss
from parity._backends.torch_side import to_torch
from parity.twins.distill import call
from parity.twins.distill.reference import dense_bucket_loss
from torch_impl.distill import BucketLossOutput
from torch_impl.distill import bucket_loss as torch_loss

TRAINED = ("hidden", "head", "embed", "proj", "bias", "weights", "normalizer")
OUTPUTS = ("loss", "per_position", "weight_sum", "teacher_loss", "label_loss")


def upstream(shape):
    """Returns the cotangent: 1 for a scalar loss, and values of either sign for an unreduced one."""
    return np.cos(np.arange(np.prod(shape))).reshape(shape)


def named(output):
    if isinstance(output, BucketLossOutput):
        return {name: getattr(output, name) for name in OUTPUTS}
    return dict(zip(OUTPUTS, output, strict=True))


def as_torch(case, device="cpu"):
    return {k: to_torch(v).to(device) if isinstance(v, np.ndarray) else v for k, v in case.items()}


def run_torch(case, loss=torch_loss, device="cpu", **options):
    case = as_torch(case, device)
    trained = {name: case[name].requires_grad_() for name in TRAINED if name in case}
    output = call(loss, case, **options)
    if output[0].requires_grad:
        (output[0] * torch.as_tensor(upstream(output[0].shape), device=device)).sum().backward()
    grads = {k: torch.zeros_like(v) if v.grad is None else v.grad for k, v in trained.items()}
    results = named(output) | grads
    return {name: tensor.double().numpy(force=True) for name, tensor in results.items()}


def run_reference(case, **options):
    as_float64 = {
        name: value.astype(np.float64) if name in (*TRAINED, "logp", "tail_mass") else value
        for name, value in case.items()
    }
    return run_torch(as_float64, dense_bucket_loss, **options)


def run_jax(case, **options):
    def loss(trained):
        output = call(jax_loss, case | trained, **options)
        return (output.loss * upstream(output.loss.shape)).sum(), output

    with jax.enable_x64(True):
        grads, output = jax.grad(loss, has_aux=True)({k: case[k] for k in TRAINED if k in case})
        return {k: np.asarray(v, np.float64) for k, v in (named(output) | grads).items()}


SIDES = {"torch": run_torch, "jax": run_jax}


def assert_same(actual, expected, tolerance=1e-9):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            actual[name], value, rtol=0, atol=tolerance, equal_nan=False, err_msg=name
        )
