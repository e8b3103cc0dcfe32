"""Each component's functions, through either bridge, against their own gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parity
from jax_impl import balance as jax_balance
from parity._core.pytrees import OUTPUT, map_leaves
from parity.twins import balance, distill, memory, training
from torch_impl import balance as torch_balance

TWINS = {
    twin.name: twin for module in (balance, distill, memory, training) for twin in module.TWINS
}
CHOSEN = {
    "distill/kl": "every option, in chunks",
    "distill/teacher_top_k": "softened",
    "distill/restrict_vocabulary": "ordinary",
    "memory/scan": "masked",
    "memory/layer": "packed",
    "training/token loss": "mean",
}
CHOSEN |= dict.fromkeys([f"memory/{x}" for x in ("write and read", "reader", "adapter")], 0)
CHOSEN |= dict.fromkeys(["memory/read policy", "memory/joint loss", "training/model"], 0)


def twin_call(name):
    case = TWINS[name].cases[CHOSEN[name]]
    case = case() if callable(case) else case
    return TWINS[name].torch_fn, TWINS[name].jax_fn, case if type(case) is tuple else (case,)


def of_arrays(fn, args):
    """`fn` as a function of the arrays in `args`, with its floating results in a list; and those arrays."""

    def unwrap(_, x):
        return x.value if isinstance(x, parity.Constant) else x

    leaves, structure = jax.tree.flatten(map_leaves(unwrap, args, OUTPUT))

    def is_array(x):
        return isinstance(x, np.ndarray)

    def flat(floats, others):
        floats, others = iter(floats), iter(others)
        given = [
            (next(floats if x.dtype == float else others) if is_array(x) else x) for x in leaves
        ]
        results = jax.tree.leaves(fn(*jax.tree.unflatten(structure, given)))
        return [y for y in results if "float" in str(getattr(y, "dtype", ""))]

    arrays = list(filter(is_array, leaves))
    return flat, [x for x in arrays if x.dtype == float], [x for x in arrays if x.dtype != float]


def total(xp, results):
    return sum(xp.sin(xp.where(xp.isfinite(y), y, 0)).sum() for y in results)


def in_torch(fn, floats, others):
    variables = [torch.tensor(x, requires_grad=True) for x in floats]
    loss = total(torch, fn(variables, [torch.tensor(x) for x in others]))
    if not loss.requires_grad:
        return [loss, *map(torch.zeros_like, variables)]
    return [loss.detach(), *torch.autograd.grad(loss, variables, materialize_grads=True)]


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.fixture(params=CHOSEN)
def call(request, x64):
    return twin_call(request.param)


@pytest.mark.slow
def test_torchs_gradients_reach_jax_also_under_jit_and_vmap(call):
    fn, floats, others = of_arrays(call[0], call[2])
    expected, bridged = in_torch(fn, floats, others), parity.as_jax(fn)
    step = jax.value_and_grad(lambda floats, others: total(jnp, bridged(floats, others)))
    mapped = jax.jit(jax.vmap(step, (0, None)))([np.stack([x, x]) for x in floats], others)
    assert_same(jax.tree.map(lambda x: np.asarray(x)[1], mapped), expected)
    assert_same(jax.jit(step)(floats, others), expected)


@pytest.mark.slow
def test_jaxs_gradients_reach_torch(call):
    """They are compared with torch's own, which the twin checks tie to JAX's."""
    expected = in_torch(*of_arrays(call[0], call[2]))
    fn, floats, others = of_arrays(call[1], call[2])
    assert_same(in_torch(parity.as_torch(fn, jit=True), floats, others), expected)


@pytest.mark.slow
def test_the_bucket_loss_is_mapped_over_rows_in_torch(x64):
    torch_fn, jax_fn, (case,) = twin_call("distill/kl")
    case = map_leaves(lambda _, x: x.value if isinstance(x, parity.Constant) else x, case, OUTPUT)
    rows = torch.tensor(np.stack([case["hidden"], -case["hidden"]]), requires_grad=True)
    bridged = parity.as_torch(lambda hidden: jax_fn(case | {"hidden": hidden})[0], jit=True)
    losses = (
        torch.vmap(bridged)(rows),
        torch.stack([torch_fn(case | {"hidden": x})[0] for x in rows]),
    )
    assert_same(*([y.detach(), torch.autograd.grad(y.sum(), rows)] for y in losses))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["protect_main", "pcgrad", "upgrad", "config", "mgda"])
def test_a_combiner_gives_its_coefficients_on_the_other_side(name, x64):
    rows = np.random.default_rng(0).normal(size=(3, 4))
    gram, ours, theirs = rows @ rows.T, getattr(torch_balance, name), getattr(jax_balance, name)
    expected = ours(torch.tensor(gram))
    assert_same(jax.jit(parity.as_jax(ours))(gram), expected)
    assert_same(parity.as_torch(theirs, jit=True)(torch.tensor(gram)), jax.jit(theirs)(gram))


@pytest.mark.slow
def test_a_balanced_run_in_torch_gives_its_weights_under_jit(x64):
    start, *data = balance.problem.make_case()
    train = TWINS["balance/relobralo_style + pcgrad"].torch_fn
    arguments = start, *(x[:5] for x in data)
    expected = jax.tree.map(torch.detach, train(*jax.tree.map(torch.tensor, arguments)))
    assert_same(jax.jit(parity.as_jax(train))(*arguments), expected)
