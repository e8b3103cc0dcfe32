"""Parameters that are not dense float32, and tensors too long for a plain sum."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.testing import assert_close

from jax_impl.optim import slab_adamw, step_stats
from torch_impl.optim import SlabAdamW
from torch_impl.training import clip_grad_norm_

VIEWS = {
    "columns": lambda x: x[:, :3],
    "every other": lambda x: x[::2, ::2],
    "transposed": lambda x: x.T,
    "transposed columns": lambda x: x.T[1:, :2],
    "one column": lambda x: x[:, 2:3],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("stats", [None, 1])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_moves_as_under_adamw_and_its_neighbours_stay(view, stats):
    ours = torch.randn(4, 6, dtype=torch.float64)
    theirs = ours.clone()
    params = [torch.nn.Parameter(view(whole)) for whole in (ours, theirs)]
    optimizers = (
        SlabAdamW({"attn.weight": params[0]}, 0.1, stats_every=stats),
        torch.optim.AdamW(params[1:], 0.1, weight_decay=0.1),
    )
    for grad in torch.randn(3, *params[0].shape, dtype=torch.float64):
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad.clone()
            optimizer.step()
    assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_get_the_moments_of_float32_ones_and_keep_them_on_loading(dtype):
    grads = (1e-3 * torch.randn(60, 4, 5)).to(getattr(torch, dtype))
    short, wide = (
        torch.nn.Parameter(torch.zeros(4, 5, dtype=d)) for d in (grads.dtype, torch.float32)
    )
    reference, optimizer = SlabAdamW({"w": wide}, 1e-3), SlabAdamW({"w": short}, 1e-3)
    params = {"w": jnp.zeros((4, 5), dtype)}
    tx = slab_adamw(params, 1e-3)
    state, update = tx.init(params), jax.jit(tx.update)
    for grad in grads:
        short.grad, wide.grad = grad, grad.float()
        reference.step(), optimizer.step()
        saved, optimizer = optimizer.state_dict(), SlabAdamW({"w": short}, 1e-3)
        optimizer.load_state_dict(saved)
        updates, state = update({"w": jnp.asarray(grad.float().numpy(), dtype)}, state, params)
        params = optax.apply_updates(params, updates)
    second_moment = reference.state[wide]["exp_avg_sq"]
    assert_close(optimizer.state[short]["exp_avg_sq"], second_moment, rtol=1e-6, atol=0)
    np.testing.assert_allclose(state.moments["shared/other"]["w"].nu, second_moment, rtol=1e-4)
    for weights in short.detach().float().numpy(), np.asarray(params["w"], np.float32):
        np.testing.assert_allclose(weights, wide.detach(), atol=1e-3)


def test_a_step_between_the_two_passes_makes_backward_raise():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    weight.grad, loss = torch.ones(2, 2), weight.square().sum()
    SlabAdamW({"w": weight}).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("shape", [(20_000, 1024), (301, 50_257)])
@pytest.mark.slow
def test_norms_of_long_tensors_are_right_to_1e_5(shape):
    param = torch.nn.Parameter(torch.full(shape, 0.1))
    param.grad = torch.full(shape, 0.3)
    root = np.prod(shape) ** 0.5
    assert clip_grad_norm_([param], np.inf).item() == pytest.approx(0.3 * root, rel=1e-5)
    trees = ({"w": x.detach().numpy()} for x in (param, param.grad, torch.zeros(shape)))
    for stats in jax.jit(step_stats)(*trees), SlabAdamW({"w": param}, 0.0).step_with_stats():
        found = float(stats.slabs["shared"].grad_norm), float(stats.slabs["shared"].weight_norm)
        assert found == pytest.approx((0.3 * root, 0.1 * root), rel=1e-5)
