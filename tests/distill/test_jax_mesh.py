"""The bucket loss on four devices, against torch's on one."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_impl.distill import DIVERGENCES, bucket_loss
from parity.twins.distill import call
from parity.twins.distill.cases import CASES, ordinary
from tests.helpers.bucket_sides import TRAINED, assert_same, named, run_torch, upstream
from tests.helpers.ranks import run_on_ranks


def compiled(case, mesh, specs, **options):
    """The step, and its arguments."""
    arrays = {name: x for name, x in case.items() if isinstance(x, np.ndarray)}
    arrays |= {
        name: jax.device_put(case[name], NamedSharding(mesh, x)) for name, x in specs.items()
    }
    trained = {name: arrays.pop(name) for name in TRAINED if name in arrays}

    def loss(trained, rest):
        output = call(bucket_loss, case | trained | rest, **options)
        return (output.loss * upstream(output.loss.shape)).sum(), output

    return jax.jit(jax.grad(loss, has_aux=True)).lower(trained, arrays).compile(), trained, arrays


def run_on(mesh, case, specs, **options):
    step, *arguments = compiled(case, mesh, specs, **options)
    grads, output = step(*arguments)
    return {name: np.asarray(x) for name, x in (named(output) | grads).items()}


def widened(name):
    """With 16 tokens, which four devices can share."""
    case, more = CASES[name](), np.random.default_rng(1).normal
    tokens = {"head", "proj", "bias"} & case.keys()
    return case | {n: np.concatenate([case[n], more(size=(3, *case[n].shape[1:]))]) for n in tokens}


def on_four_devices(_):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    explicit = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    automatic = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    both = {"hidden": P("data"), "head": P("model")}
    named = {"batch_axes": "data", "vocabulary_axes": "model"}
    runs = [(explicit, "every option, in chunks", both, {"divergence": x}) for x in DIVERGENCES]
    runs += [
        (explicit, "softened, smoothed and unreduced", both | {"labels": P("data")}, {}),
        (explicit, "garbage under the mask", {"head": P(("model", "data"))}, {}),
        (explicit, "no teacher", {"hidden": P("data", None, "model"), "head": P("data")}, {}),
        (automatic, "label fallback", both, named),
    ]
    for mesh, name, specs, options in runs:
        expected = run_torch(widened(name), divergence=options.get("divergence", "kl"))
        assert_same(run_on(mesh, widened(name), specs, **options), expected, 1e-10)

    case = widened("ordinary")
    case["labels"][1, 2] = 16
    case["hidden"] = jax.device_put(case["hidden"], NamedSharding(explicit, P("data")))
    with jax.set_mesh(explicit), pytest.raises(ValueError, match=r"16 at position \[1, 2\]"):
        call(bucket_loss, case)
    with pytest.raises(ValueError, match="no axis 'tensor'"):
        call(bucket_loss, case, vocabulary_axes="tensor")

    inside = partial(bucket_loss, head=np.ones((2, 1)), teacher=None, labels=[0], batch_axes="data")
    with pytest.raises(ValueError, match="inside shard_map"):
        jax.shard_map(inside, mesh=automatic, in_specs=P("data"), out_specs=P())(np.ones((2, 1)))

    case = ordinary(batch=(96,), width=40, vocabulary=1000)
    one, four = (compiled(case, explicit, specs)[0] for specs in ({"head": P()}, both))
    assert four.cost_analysis()["flops"] < 0.3 * one.cost_analysis()["flops"]
    shapes = set(re.findall(r"f64\[([\d,]+)\]", four.as_text()))
    assert {"48,40", "500,40"} <= shapes
    assert not shapes & {"96,40", "1000,40", "40,1000", "48,1000", "96,500"}


@pytest.mark.slow
def test_four_devices_match_one_with_a_quarter_of_the_work():
    run_on_ranks(on_four_devices, 1, join=False)
