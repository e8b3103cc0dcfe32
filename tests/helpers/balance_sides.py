"""Steps either side's balancer on losses with given values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_impl import balance as jax_balance
from torch_impl import balance as torch_balance
from twinspec.balance import LossTerm, OptionalLoss


def plain_terms(count):
    return [LossTerm(f"t{index}", main=index == 0) for index in range(count)]


class TorchSide:
    def __init__(self, *args, **settings):
        self.balancer = torch_balance.Balancer(*args, **settings)
        self.state_dict, self.load = self.balancer.state_dict, self.balancer.load_state_dict

    def step(self, grads, raw=None, step=0, absent=(), **options):
        grads = torch.as_tensor(np.asarray(grads))
        raw = np.ones(len(grads)) if raw is None else raw
        x = torch.zeros_like(grads[0], requires_grad=True)
        losses = {
            term.name: float(value) + x @ grad
            for term, value, grad in zip(self.balancer.terms, raw, grads, strict=True)
        } | dict.fromkeys(absent)
        report = self.balancer.backward(losses, [x], step=step, **options)
        return (torch.zeros_like(x) if x.grad is None else x.grad).double().numpy(), report


class JaxSide:
    def __init__(self, *args, **settings):
        self.balancer = jax_balance.Balancer(*args, **settings)
        self.state = self.balancer.init()
        self._grad = jax.jit(
            self.balancer.grad, static_argnums=0, static_argnames=("diagnostics", "update")
        )

    def step(self, grads, raw=None, step=0, absent=(), **options):
        grads = jnp.asarray(grads)
        raw = jnp.ones(len(grads)) if raw is None else jnp.asarray(raw, float)
        x = jnp.zeros_like(grads[0])
        flags = [term.name not in absent for term in self.balancer.terms] if absent else None
        grad, self.state, report = self._grad(
            self._losses, x, self.state, raw, grads, flags, step=step, **options
        )
        report.check()
        return np.asarray(grad, float), report

    def state_dict(self):
        return self.balancer.state_dict(self.state)

    def load(self, saved):
        self.state = self.balancer.load_state_dict(saved)

    def _losses(self, x, raw, grads, flags):
        losses = [raw[index] + x @ grads[index] for index in range(len(raw))]
        losses = map(OptionalLoss, losses, flags) if flags else losses
        return {term.name: loss for term, loss in zip(self.balancer.terms, losses, strict=True)}


SIDES = {"torch": TorchSide, "jax": JaxSide}
