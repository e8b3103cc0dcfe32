"""A call of every public function that takes arrays, written once for both sides.

Each takes a `Side`. The letters of a shape are sizes, and `B` is always the batch.
"""

import importlib
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

import parity
from twinspec.balance import WEIGHTINGS

SIZES = {"B": 3, "T": 5, "D": 4, "V": 7, "K": 2}
COMPONENTS = ("distill", "optim", "balance", "memory", "training", "models")


class Side:
    """Makes one side's arrays and modules. `lay_out` turns a NumPy array into the side's own."""

    def __init__(self, name, lay_out, dtype, sizes=SIZES, draw=lambda x, axes: x):
        self.is_torch, self.sizes, self.dtype = name == "torch", sizes, dtype
        self.array, self._draw = lay_out, draw
        for component in COMPONENTS:
            setattr(self, component, importlib.import_module(f"{name}_impl.{component}"))

    def _random(self, name, axes, draw):
        shape = [int(self.sizes.get(axis, axis)) for axis in axes.split()]
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return self.array(self._draw(np.asarray(draw(rng, shape)), axes.split()))

    def floats(self, name, axes, low=-1, high=1):
        """Multiples of 1/128, which every dtype holds."""
        return self._random(
            name, axes, lambda rng, shape: np.round(rng.uniform(low, high, shape) * 128) / 128
        )

    def like(self, axes, value):
        return self._random("", axes, lambda _, shape: np.full(shape, value))

    def ids(self, name, axes):
        return self._random(
            name, axes, lambda rng, shape: rng.integers(self.sizes["V"], size=shape)
        )

    def mask(self, name, axes):
        return self._random(name, axes, lambda rng, shape: rng.random(shape) < 0.8)

    def module(self, component, kind, *args, **options):
        """Both sides get the same weights, which are multiples of 1/128 too."""
        torch.manual_seed(0)
        ours = getattr(importlib.import_module(f"torch_impl.{component}"), kind)(*args, **options)
        for param in ours.parameters():
            param.data = (param.data.clamp(-1, 1) * 128).round() / 128
        if self.is_torch:
            return ours.to(self.array(np.zeros(())).device, self.dtype)
        options |= {"param_dtype": self.dtype} | (
            {} if kind == "SlotReader" else {"rngs": nnx.Rngs(0)}
        )
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.ensure_compile_time_eval(),
        ):
            return parity.copy_weights(
                ours, getattr(getattr(self, component), kind)(*args, **options)
            )

    def with_gradient(self, function, x):
        """`function` returns a loss and anything else."""
        if not self.is_torch:
            return jax.value_and_grad(function, has_aux=True)(x)
        result = function(x.requires_grad_())
        return result, torch.autograd.grad(result[0], x)[0]


def bucket_loss(side):
    distill = side.distill
    slots = side.sizes["K"]
    logp = -1.25 if slots < side.sizes["V"] else 0.0
    teacher = distill.TeacherTopK(
        side.like("B T K", np.arange(slots)),
        side.like("B T K", logp),
        side.like("B T", round(128 * (1 - slots * np.exp(logp))) / 128),
        side.mask("present", "B T"),
    )
    markov = distill.MarkovBias(
        side.floats("embed", "V 2"), side.floats("proj", "V 2"), side.ids("previous", "B T")
    )
    options = {"labels": side.ids("labels", "B T"), "mask": side.mask("mask", "B T")}
    options |= {"weights": side.floats("weights", "B T", 0.5), "bias": side.floats("bias", "V")}

    options |= {"markov": markov, "ce_weight": 0.5, "z_weight": 0.1, "softcap": 3.0}

    def loss(hidden):
        head = side.floats("head", "V D")
        outs = [
            distill.bucket_loss(hidden, head, teacher, divergence=name, **options)
            for name in distill.DIVERGENCES
        ]
        live = distill.teacher_top_k(side.floats("logits", "B T V"), slots, 2.0)
        kept = distill.restrict_vocabulary(live, side.like("V", np.arange(side.sizes["V"])[::-1]))
        softened = {"temperature": 2.0, "label_smoothing": 0.25, "reduction": "none"}
        outs.append(distill.bucket_loss(hidden, head, kept, **options, **softened))
        return sum(out.loss.sum() for out in outs), outs

    return side.with_gradient(loss, side.floats("hidden", "B T D"))


def scan(side):
    state = side.memory.init_state([side.floats("w1", "B D 3") / 2, side.floats("w2", "B 3 D") / 2])
    gates = {name: side.floats(name, "B T", 0, 0.1) for name in ("lr", "momentum", "decay")}
    q, v = side.floats("q", "B T D"), side.floats("v", "B T D")

    def loss(k):
        y, after = side.memory.memory_scan(
            q, k, v, state, **gates, chunk_size=2, mask=side.mask("mask", "B T")
        )
        return y.sum(), (y, after.weights, side.memory.memory_read(q, after))

    return side.with_gradient(loss, side.floats("k", "B T D"))


def layer(side):
    module = side.module("memory", "NeuralMemory", side.sizes["D"], chunk_size=2)
    state = module.init_state(side.sizes["B"])
    x, mask = side.floats("x", "B T D"), side.mask("mask", "B T")
    y, state = module(x, state, mask, side.ids("segments", "B T"))
    return y, state.weights, state.recent, module.read(x, state, mask)


def policy(side):
    weights = side.array(np.linspace(-1, 1, 3 * (side.sizes["D"] + 5)).reshape(-1, 3))
    logits = side.memory.policy_logits(
        side.floats("q", "B T D"), side.floats("r", "B T 2 D"), weights
    )
    return side.memory.policy_loss(logits, side.floats("nll", "B T 3"), mask=side.mask("m", "B T"))


def ports(side):
    module = side.module("memory", "PortMemory", {"a": side.memory.Port(side.sizes["D"])}, dim=3)
    x = side.floats("x", "B T D")
    given = {"a": x}, {"a": side.mask("mask", "B T")}
    out = module(*given, state=module.init_state(side.sizes["B"]))
    again = module.write_read_loss(*given)
    return out.loss, again.per_example, module.keys("a", x), module.read("a", x, out.state)


def reader(side):
    module = side.module("memory", "SlotReader", heads=2, slots=2)
    q, k, v = side.floats("q", "B 2 K D"), side.floats("k", "B 1 T D"), side.floats("v", "B 1 T D")
    observed = side.mask("observed", "B T")
    out = module(q, k, v, observed, side.mask("answers", "B K"))
    return out, module.read(q, module.write(k, v, observed))


def adapter(side):
    module = side.module("memory", "EpisodicAdapter", {"a": (side.sizes["D"], 2)}, rank=2)
    x, rows = side.floats("x", "B T D"), side.sizes["B"]
    fast = module.write(lambda fast: ((module(x, fast["a"]) - 1) ** 2).sum((1, 2)), rows)
    return module(x, fast["a"]), module.init_weights(rows)


def joint_loss(side):
    losses = side.floats("supervised", ""), side.floats("memory", "B")
    prompt = side.memory.prompt_mask(side.ids("labels", "B T"), side.mask("mask", "B T"))
    return side.memory.joint_loss(*losses, side.ids("tokens", "B")), prompt


def token_loss(side):
    tokens, mask = side.ids("tokens", "B T"), side.mask("mask", "B T")

    def loss(logits):
        out = side.training.token_loss(logits, tokens, mask, 0.1, [side.floats("aux", "")], 0.5)
        return out.loss, (out, side.training.next_token_targets(tokens, mask))

    return side.with_gradient(loss, side.floats("logits", "B T V"))


def model(side):
    sizes = {"width": 4, "slabs": 1, "heads": 1, "image_size": 2, "patch": 2, "vision_width": 4}
    module = side.module("models", "SlabVLM", side.sizes["V"], **sizes)
    batch = {"tokens": side.ids("tokens", "B T"), "mask": side.mask("mask", "B T")}
    batch |= {"images": side.floats("images", "B 1 2 2"), "image_mask": side.mask("seen", "B")}
    module.configure_optimizer()
    # Flax's norms promote every dtype but float32.
    with jax.numpy_dtype_promotion("strict" if str(side.dtype) == "float32" else "standard"):
        return module.training_step(batch).loss, module.validation_step(batch).loss


def counts(side):
    batch = {"tokens": side.ids("tokens", "B T"), "mask": side.mask("mask", "B T")}
    return side.training.count_tokens([batch] if side.is_torch else batch).normalizer


def combiners(side):
    rows = side.sizes["K"]
    gram = side.array(np.array([[1, -0.5], [-0.5, 0.75]])[:rows, :rows])
    names = "protect_main", "pcgrad", "upgrad", "config", "mgda"
    return [getattr(side.balance, name)(gram) for name in names]


def balancer(side):
    return [_balanced(side, weighting) for weighting in WEIGHTINGS]


def _balanced(side, weighting):
    terms = [
        side.balance.LossTerm("a", main=True),
        side.balance.LossTerm("b", schedule=side.balance.Ramp(0, 2)),
    ]
    balancer = side.balance.Balancer(terms, weighting, "pcgrad")
    params, x = {"w": side.floats("w", "T D")}, side.floats("x", "B T D")

    def losses(params):
        return {"a": (params["w"] ** 2).sum() + 1, "b": ((params["w"][None] - x) ** 2).sum() + 1}

    if not side.is_torch:
        balancer.inspect(losses, params, balancer.init(), step=1)
        return balancer.grad(losses, params, balancer.init(), step=1)[0]
    params["w"].requires_grad_()
    balancer.inspect(losses(params), params, step=1)
    balancer.backward(losses(params), params, step=1)
    return {"w": params["w"].grad}


def optimizer(side):
    params = {"w": side.floats("w", "T D"), "b": side.floats("b", "D")}
    grads = {"w": side.floats("gw", "T D", 0.1), "b": side.floats("gb", "D", 0.1)}
    if not side.is_torch:
        rate = side.training.warmup_decay(0.125, steps=4)
        tx = side.optim.slab_adamw(params, rate, warmup={"other": 2})
        updates, _ = tx.update(grads, tx.init(params), params, has_grad={"b": True})
        stats = side.optim.step_stats(params, grads, updates, plan=tx.plan, step=0)
        return optax.apply_updates(params, updates), jnp.asarray(stats.table)[:, :2]
    for name, param in params.items():
        param.requires_grad_().grad = grads[name]
    side.optim.build_groups(params)
    side.training.clip_grad_norm_(params.values(), 100.0)
    stats = side.optim.SlabAdamW(params, 0.125, warmup={"other": 2}).step_with_stats()
    return params, torch.tensor(stats.table, dtype=torch.float64)[:, :2]


CALLS = [bucket_loss, scan, layer, ports, reader, adapter, joint_loss, token_loss, model]
CALLS += [policy, counts, combiners, balancer, optimizer]
