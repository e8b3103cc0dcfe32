"""The bucket loss in torch, in JAX and from dense logits: each divergence on each case."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import ml_dtypes
import numpy as np

from jax_impl import distill as jax_side
from parity import Constant, Twin, current_device
from parity.twins.distill.cases import (
    CASES,
    SINGLE_OPTIONS,
    Case,
    restrictions,
    teacher_logits,
    with_head_in,
)
from parity.twins.distill.reference import dense_bucket_loss, dense_restriction, dense_top_k
from torch_impl import distill as torch_side
from twinspec.distill import DIVERGENCES, MarkovBias, TeacherTopK, every_result


def call(loss: Callable[..., Any], case: Case, **options: Any) -> Any:
    """Calls any version of the bucket loss on a case."""
    rest = case | options
    teacher = markov = None
    if "ids" in rest:
        teacher = TeacherTopK(*(rest.pop(name, None) for name in TeacherTopK._fields))
    if "embed" in rest:
        markov = MarkovBias(*(rest.pop(name) for name in MarkovBias._fields))
    return loss(rest.pop("hidden"), rest.pop("head"), teacher, markov=markov, **rest)


def _all_results(loss: Callable[..., Any], case: Case, **options: Any) -> tuple[Any, ...]:
    return every_result(call(loss, case, **options))


def with_constant_teacher(case: Case) -> Case:
    return case | {name: Constant(case[name]) for name in ("logp", "tail_mass") if name in case}


_FEW = ("ordinary", "bfloat16 head")


def _low_precision_heads() -> dict[str, Callable[[], Case]]:
    vocabulary = 128256 if current_device() == "cuda" else 8200
    dtypes = {"bfloat16 head": ml_dtypes.bfloat16, "float16 head": np.float16}
    return {name: partial(with_head_in, dtype, vocabulary) for name, dtype in dtypes.items()}


def _twins(divergence: str) -> list[Twin]:
    torch_fn = partial(_all_results, torch_side.bucket_loss, divergence=divergence, backend="torch")
    jax_fn = partial(_all_results, jax_side.bucket_loss, divergence=divergence)
    reference = partial(call, dense_bucket_loss, divergence=divergence)
    builders = CASES | SINGLE_OPTIONS | _low_precision_heads() if divergence == "kl" else CASES
    cases = {name: with_constant_teacher(build()) for name, build in builders.items()}
    name = f"distill/{divergence}"
    # The other results are detached on purpose, which finite differences would report as an error.
    losses = [lambda case, fn=fn: fn(case)[0] for fn in (torch_fn, jax_fn)]
    smooth = {key: cases[key] for key in ("ordinary", "every option, in chunks")}
    if divergence == "kl":
        smooth["softened"] = cases["softened, smoothed and unreduced"]
    twins = [
        Twin(name, torch_fn, jax_fn, cases, reference),
        Twin(f"{name}/finite differences", losses[0], losses[1], smooth, finite_differences=True),
    ]
    if find_spec("triton"):  # the harness interprets its kernels, which is slow
        chosen = cases if current_device() == "cuda" else {n: cases[n] for n in cases if n in _FEW}
        kernels = partial(torch_fn, backend="triton")
        twins.insert(0, Twin(f"{name}/triton", kernels, jax_fn, chosen, reference))
    return twins


def _teacher_twins() -> list[Twin]:
    def top_k(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: list(fn(*args)[:3])

    def restrict(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: list(fn(TeacherTopK(*args[:3]), args[3])[:3])

    return [
        Twin(
            "distill/teacher_top_k",
            top_k(torch_side.teacher_top_k),
            top_k(jax_side.teacher_top_k),
            teacher_logits(),
            top_k(dense_top_k),
        ),
        Twin(
            "distill/restrict_vocabulary",
            restrict(torch_side.restrict_vocabulary),
            restrict(jax_side.restrict_vocabulary),
            restrictions(),
            restrict(dense_restriction),
        ),
    ]


TWINS = [twin for divergence in DIVERGENCES for twin in _twins(divergence)] + _teacher_twins()
