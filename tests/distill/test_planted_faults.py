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
    ("torch", "tail term dropped"): ("d_buckets[:, -1:] / rows.tail_sum", "0 / rows.tail_sum"),
    ("torch", "a sign"): ("- slope.sum(-1)", "+ slope.sum(-1)"),
    ("torch", "a missing weight"): ("d_buckets = weight[:, None] *", "d_buckets = weight.mean() *"),
    ("torch", "a repeated id counted twice"): (
        "own.ids, d_top)",
        "own.ids, d_top * (1 + REPEATED(targets.ids)))",
    ),
    ("jax", "tail term dropped"): ("(d_buckets[:, -1] /", "(0 /"),
    ("jax", "a sign"): ("d_divergence + pull", "-d_divergence + pull"),
    ("jax", "a missing weight"): ("d_buckets = weight[:, None] *", "d_buckets = weight.mean() *"),
    ("jax", "a repeated id counted twice"): (
        "set(d_buckets[:, :-1],",
        "set(d_buckets[:, :-1] * (1 + REPEATED(targets.ids)),",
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
    files = {"torch": ["_buckets", "_chunk"], "jax": ["_chunk"]}[framework]
    source = "".join(
        inspect.getsource(import_module(f"{framework}_impl.distill.{x}")) for x in files
    )
    source = source.replace("from torch_impl.distill._buckets import", "# the copy above has")
    assert source.count(right) == 1
    copy = {"REPEATED": lambda ids: ids == repeated_id}
    exec(source.replace(right, wrong), copy)
    file, name = {"torch": ("_chunk", "score_chunk_"), "jax": ("_sweep", "score_chunk")}[framework]
    monkeypatch.setattr(f"{framework}_impl.distill.{file}.{name}", copy[name])
    if framework == "jax":  # with traces of its own, so that no other test meets the fault
        fresh = jax.jit(partial(_loss._divided.__wrapped__), static_argnums=(1, 2))
        monkeypatch.setattr(_loss, "_divided", fresh)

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
