import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torch_impl.memory import NeuralMemory, Port, PortMemory, init_state, memory_scan


def gradients(layer, run, x):
    y = run(x)[0]
    return [y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gates", [None, (9, 9, -20), (9, -9, -20)], ids=str)
def test_the_layer_stays_finite_over_16384_tokens(dtype, gates):
    layer = NeuralMemory(32, heads=2).to(dtype)
    x = torch.randn(2, 16384, 32, dtype=dtype)
    x[1] = x[1, 0]  # one token, repeated
    if gates:
        layer.gate_bias.data[:] = torch.tensor(gates)
    found = gradients(layer, layer, x)
    assert found[0].dtype == dtype
    assert all(value.isfinite().all() for value in found)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_memory_is_written_without_autograd(mode):
    layer = NeuralMemory(8, chunk_size=4)
    ports = PortMemory({"a": Port(8)}, 4)
    x = torch.randn(2, 9, 8)
    expected = layer(x)[0], ports({"a": x}, {"a": torch.ones(2, 9)}).loss
    with mode():
        torch.testing.assert_close(
            (layer(x)[0], ports({"a": x}, {"a": torch.ones(2, 9)}).loss), expected
        )


def compiled(layer):
    """As one file of scalar code, which halves the C++ compiler's time."""
    return torch.compile(layer, fullgraph=True, options={"cpp_wrapper": True, "cpp.simdlen": 1})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: lambda x: checkpoint(layer, x, use_reentrant=False),
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
    ids=["checkpoint", "compile"],
)
def test_a_wrapped_layer_gives_the_same_gradients(wrap):
    layer = NeuralMemory(8, heads=2, chunk_size=4)
    x = torch.randn(2, 5, 8)
    found = gradients(layer, wrap(layer), x)
    expected = gradients(layer, layer, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_autocast_leaves_the_state_in_float32():
    layer, x = NeuralMemory(8, chunk_size=4), torch.randn(2, 9, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y, state = layer(x)
    assert {x.dtype for x in (*state.weights, state.recent)} == {torch.float32}
    torch.testing.assert_close(y.float(), layer(x)[0], atol=0.05, rtol=0)


def test_heads_share_no_storage():
    layer = NeuralMemory(8, heads=2)
    for weights in layer.initial, layer.init_state(3).weights:
        others = weights[0][1:].clone()
        weights[0].data[0] += 1
        assert torch.equal(weights[0][1:], others)
        assert not torch.equal(weights[1][0], weights[1][1])


def test_the_second_derivative_is_right():
    layer = NeuralMemory(2, chunk_size=2).double()
    x = torch.randn(1, 3, 2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x.requires_grad_())


def test_every_other_way_to_differentiate_gives_the_hand_written_jacobian():
    layer, x = NeuralMemory(2, chunk_size=2).double(), torch.randn(1, 6, 2, dtype=torch.float64)

    def run(x):
        y, state = layer(x, segment_ids=torch.tensor([[0, 0, 0, 1, 1, 1]]))
        return y, state.chunk_start[0]

    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(run, x)
    for options in {"vectorize": True}, {"create_graph": True}:
        torch.testing.assert_close(jacobian(run, x, **options), expected)
    torch.testing.assert_close(torch.func.jacrev(run)(x), expected)
    with forward_ad.dual_level():
        y, _ = run(forward_ad.make_dual(x, x.cos()))
        pushed = torch.tensordot(expected[0], x.cos(), 3)
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, pushed)


def test_the_caller_may_overwrite_the_inputs_and_move_the_saved_tensors():
    x = torch.randn(1, 4, 2, requires_grad=True)

    def second_derivative(in_place):
        v, state = x * 2, init_state([torch.zeros(1, 2, 2)])
        y, _ = memory_scan(x, x, v, state, lr=0.1, momentum=0.5, decay=0.1, chunk_size=2)
        total = v.add_(y) if in_place else v + y
        (slope,) = torch.autograd.grad(total.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    expected = second_derivative(False)
    torch.testing.assert_close(second_derivative(True), expected)
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(second_derivative(False), expected)


def kept_bytes(layer, x):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(("heads", "gib"), [(32, 0.5), (1, 2.0)])
def test_a_wide_layer_keeps_little_for_the_backward_pass(heads, gib):
    with torch.device("meta"):
        layer = NeuralMemory(2048, heads=heads, chunk_size=128)
        assert kept_bytes(layer, torch.empty(1, 2048, 2048, requires_grad=True)) < gib * 2**30


def test_outer_training_widens_the_gap_that_the_write_makes():
    memory = PortMemory({"a": Port(16)}, 16)
    observed = {"a": torch.ones(16, 9)}
    optimizer = torch.optim.Adam(memory.parameters(), 0.02)
    held_out = {"a": torch.randn(16, 9, 16)}
    first = memory(held_out, observed)
    for _ in range(100):
        memory({"a": torch.randn(16, 9, 16)}, observed).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    last = memory(held_out, observed)
    assert last.before - last.after > 3 * (first.before - first.after) > 0
    assert last.after < 0.6 * first.after


@pytest.mark.parametrize("gain", [1.5, 4])
def test_a_deep_memory_with_grown_weights_stays_finite(gain):
    layer = NeuralMemory(32, heads=2, depth=4, chunk_size=16)
    for param in layer.parameters():
        param.data *= gain
    x = torch.cat([torch.randn(1, 512, 32), torch.randn(1, 1, 32).expand(1, 512, 32)])
    assert layer(x)[0].isfinite().all()


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_damping_leaves_an_ordinary_layer_as_it_is(depth, monkeypatch):
    layer, x = NeuralMemory(64, heads=2, depth=depth, chunk_size=16), torch.randn(2, 256, 64)
    damped = layer(x)[0]
    monkeypatch.setattr("torch_impl.memory._layer.MAX_GRADIENT", None)
    assert torch.equal(layer(x)[0], damped)
