"""Ports that hold or use their weights in ways that no name tells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, PartitionSpec
from torch import nn

import parity
from parity._backends.torch_equivalents import in_float64
from tests.helpers.ports import normal
from tests.helpers.ranks import run_on_ranks

X = normal(12, 8)
EXPERTS = 4


def compare(*arguments, **options):
    return parity.compare_modules(*arguments, explore=False, **options)


def zeros(*shapes):
    return [np.zeros(shape, "f4") for shape in shapes]


class Experts(nn.Module):
    def __init__(self, is_grouped=False):
        super().__init__()
        self.is_grouped, self.router = is_grouped, nn.Linear(8, EXPERTS, bias=False)
        self.wide = nn.Parameter(torch.randn(EXPERTS, 8, 8))
        self.narrow = nn.Parameter(torch.randn(EXPERTS, 8, 4))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        order = chosen.flatten().argsort()
        ends = torch.bincount(chosen.flatten(), minlength=EXPERTS).cumsum(0).int()

        def times(rows, stack):
            if self.is_grouped:
                return torch._grouped_mm(rows, stack.mT, ends)
            groups = rows.tensor_split(ends[:-1].tolist())
            return torch.cat([group @ w.T for group, w in zip(groups, stack, strict=True)])

        gate, up = times(x[order // 2], self.wide).chunk(2, -1)
        results = times(gate.tanh() * up, self.narrow)[order.argsort()]
        return (results.view(-1, 2, 8) * shares[..., None]).sum(1)


def routed(p, x, form, activation=jnp.tanh):
    shares, chosen = jax.lax.top_k(jax.nn.softmax(x @ p[0]), 2)
    mix = (jax.nn.one_hot(chosen, EXPERTS) * shares[..., None]).sum(1)
    if form == "gathered":
        gate, up = (jnp.einsum("td,tkdf->tkf", x, w[chosen]) for w in p[1:3])
        return jnp.einsum("tkf,tkfd,tk->td", activation(gate) * up, p[3][chosen], shares)
    if form == "dense":
        gate, up = (jnp.einsum("td,edf->tef", x, w) for w in p[1:3])
        return jnp.einsum("tef,efd,te->td", activation(gate) * up, p[3], mix)
    rows = [x * (mix[:, at, None] > 0) for at in range(EXPERTS)]
    hidden = [activation(h @ p[1][at]) * (h @ p[2][at]) for at, h in enumerate(rows)]
    return sum(h @ p[3][at] * mix[:, at, None] for at, h in enumerate(hidden))


STACKS = zeros((8, EXPERTS), (EXPERTS, 8, 4), (EXPERTS, 8, 4), (EXPERTS, 4, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "is_grouped"), [("dense", True), ("gathered", False), ("looped", False)]
)
def test_stacked_experts_are_paired_in_float64_and_a_fault_in_them_is_located(form, is_grouped):
    torch.manual_seed(0)
    original = Experts(is_grouped)
    report = compare(original, (lambda p, x: routed(p, x, form), STACKS), X)
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert report.weight_map["2"].code == "state['wide'][:, 4:8].transpose(0, 2, 1)"
    report = compare(original, (lambda p, x: routed(p, x, form, jnp.sin), STACKS), X)
    assert (report.verdict, report.origin.right.operation) == ("differ", "sin")


def test_a_torch_port_whose_shapes_depend_on_its_routing_is_paired():
    def two():
        return nn.Sequential(Experts(), nn.Tanh(), Experts())

    torch.manual_seed(0)
    assert compare(two(), nn.Sequential(nn.Identity(), two()), X).ok


def test_a_batch_norm_that_is_folded_into_a_scale_and_a_shift_is_paired():
    def apply(p, x):
        slope = jax.lax.rsqrt(p[3] + 1e-5) * p[0]
        return x @ p[4] * slope + (p[1] - p[2] * slope)

    original = nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6))
    report = compare(original, (apply, zeros(6, 6, 6, 6, (8, 6))), X)
    assert report.ok
    assert report.weight_map["2"].sources == ("1.running_mean",)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        angles = torch.arange(len(x))[:, None, None] * torch.tensor([1, 0.25])
        q, k, v = (f(x).view(-1, 2, 4) for f in (self.q, self.k, self.v))
        q, k = (
            torch.cat(
                [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
            )
            for a, b in (q.chunk(2, -1), k.chunk(2, -1))
        )
        return torch.einsum("hqk,khd->qhd", torch.einsum("qhd,khd->hqk", q, k).softmax(-1), v)


def interleaved(matrices, x):
    angles = jnp.arange(len(x))[:, None, None] * np.array([1, 0.25])
    q, k, v = ((x @ w).reshape(-1, 2, 4) for w in matrices)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    q, k = (
        jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        for a, b in ((q[..., ::2], q[..., 1::2]), (k[..., ::2], k[..., 1::2]))
    )
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k)), v)


def test_the_other_rotary_convention_is_paired_unless_the_names_say_otherwise():
    original = Rotary()
    report = compare(original, (interleaved, zeros(*[(8, 8)] * 3)), X)
    assert report.ok
    assert "0, 1 were permuted" in " ".join(report.notes)
    state = {name: x.numpy() for name, x in original.state_dict().items()}
    keys = eval(report.weight_map["1"].code, {"state": state})
    np.testing.assert_array_equal(keys, state["k.weight"].T[:, [0, 2, 1, 3, 4, 6, 5, 7]])
    named = {name: {"kernel": np.zeros((8, 8), "f4")} for name in "qkv"}
    ported = (lambda p, x: interleaved([p[name]["kernel"] for name in "qkv"], x)), named
    report = compare(original, ported, X)
    assert (report.verdict, report.findings[0].cause) == ("differ", "rotary")


def test_an_array_that_is_called_value_is_no_swap():
    def apply(boxes, x):
        return interleaved([box["value"] for box in boxes], x)

    assert compare(Rotary(), (apply, [{"value": w} for w in zeros(*[(8, 8)] * 3)]), X).ok


@pytest.mark.parametrize("activation", [jnp.tanh, jnp.sin])
def test_a_shard_map_is_paired_and_its_lines_are_shown(activation):
    mesh = jax.make_mesh((jax.device_count(),), ("m",), (AxisType.Auto,))

    def local(first, second, x):
        x = jax.lax.all_gather(x, "m", tiled=True)
        return jax.lax.psum_scatter(activation(x @ first) @ second, "m", tiled=True)

    specs = PartitionSpec(None, "m"), PartitionSpec("m"), PartitionSpec("m")
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=PartitionSpec("m"))
    original = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 3, bias=False))
    report = compare(original, (lambda p, x: mapped(*p, x), zeros((8, 16), (16, 3))), X)
    operations = [origin.right.operation for origin in report.origins]
    assert (report.ok, operations) == ((True, []) if activation is jnp.tanh else (False, ["sin"]))


def on_four_devices(_):
    jax.config.update("jax_num_cpu_devices", 4)
    for activation in jnp.tanh, jnp.sin:
        test_a_shard_map_is_paired_and_its_lines_are_shown(activation)


@pytest.mark.slow
def test_so_is_one_that_splits_the_weights_over_four_devices():
    run_on_ranks(on_four_devices, 1, join=False)


def test_a_cache_that_is_written_at_an_int32_position_is_judged_in_float64():
    def apply(p, x):
        cache, position = jnp.zeros((16, 3), jnp.float32), jnp.zeros((), jnp.int32)
        return jax.lax.dynamic_update_slice(cache, x @ p[0], (position, 0))[:12]

    report = compare(nn.Linear(8, 3, bias=False), (apply, zeros((8, 3))), X)
    assert (report.verdict, report.judged_at) == ("agree", "float64")


@pytest.mark.parametrize(
    "shapes", [((8, 4), (2, 4, 8)), ((2, 4, 8), (8, 8)), ((4, 8), (8, 4)), ((2, 4, 8), (2, 8, 4))]
)
def test_the_equivalent_of_grouped_mm_is_torchs_own_product(shapes):
    ends = (
        None if len(shapes[0]) == len(shapes[1]) == 3 else torch.tensor([4, 8], dtype=torch.int32)
    )
    a, b = (torch.from_numpy(normal(*shape)) for shape in shapes)
    wide = a.double(), b.double(), ends
    product = in_float64(torch.ops.aten._grouped_mm.default, wide)(*wide)
    torch.testing.assert_close(product.float(), torch._grouped_mm(a, b, ends))
