"""Faults planted in a copy of each side's derivative must not get past the harness."""

import inspect
from functools import partial
from importlib import import_module

import jax
import numpy as np
import pytest

import parity
from jax_impl.distill import _loss
from parity.twins.distill import call, jax_side, torch_side, with_constant_teacher
from parity.twins.distill.cases import CASES

FAULTS = {
    ("torch", "tail term dropped"): ("d_buckets[:, -1:] / stats.tail_sum", "0 / stats.tail_sum"),
    ("torch", "a sign"): ("- d_log_q.sum(-1)", "+ d_log_q.sum(-1)"),
    ("torch", "a missing weight"): ("d_buckets = weight[:, None] *", "d_buckets = weight.mean() *"),
    ("torch", "a repeated id counted twice"): (
        "local.ids, d_top)",
        "local.ids, d_top * (1 + REPEATED(local.ids)))",
    ),
    ("jax", "tail term dropped"): ("(d_buckets[:, -1] /", "(0 /"),
    ("jax", "a sign"): ("d_divergence + d_log_sum_exp", "-d_divergence + d_log_sum_exp"),
    ("jax", "a missing weight"): ("d_buckets = weight[:, None] *", "d_buckets = weight.mean() *"),
    ("jax", "a repeated id counted twice"): (
        "set(d_buckets[:, :-1],",
        "set(d_buckets[:, :-1] * (1 + REPEATED(local.ids)),",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "fault"), FAULTS)
def test_the_harness_catches(framework, fault, monkeypatch):
    case = CASES["ordinary"]()
    case["ids"][0, 0, 3] = repeated_id = int(case["ids"][0, 0, 0])
    case["logp"][0, 0, 3] = -9999
    case["tail_mass"][0, 0] = 1 - np.exp(case["logp"][0, 0]).sum()
    case["mask"][1], case["mask"][0, 2:] = False, False

    right, wrong = FAULTS[framework, fault]
    package = f"{framework}_impl.distill"
    source = "".join(
        inspect.getsource(import_module(f"{package}.{file}")) for file in ("_buckets", "_chunk")
    )
    source = source.replace(f"from {package}._buckets import", "# the copy above has")
    assert source.count(right) == 1
    copy = {"REPEATED": lambda ids: ids == repeated_id}
    exec(source.replace(right, wrong), copy)
    name = {"torch": "_backends.score_softmax_", "jax": "_chunk.score_softmax"}[framework]
    monkeypatch.setattr(f"{package}.{name}", copy[name.partition(".")[2]])
    if framework == "jax":  # with traces of its own, so that no other test meets the fault
        fresh = jax.jit(partial(_loss._jitted_loss.__wrapped__), static_argnums=(1, 2))
        monkeypatch.setattr(_loss, "_jitted_loss", fresh)

    sides = {
        "torch": partial(call, torch_side.bucket_loss),
        "jax": partial(call, jax_side.bucket_loss),
    }
    case = with_constant_teacher(case)
    compared = parity.compare(*sides.values(), case)
    differenced = parity.check_gradients(
        lambda c: sides[framework](c).loss, case, framework=framework
    )
    for report in (compared, differenced):
        assert report.verdict == "differ"
        assert {finding.kind for finding in report.findings} == {"gradient"}
