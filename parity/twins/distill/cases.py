"""Inputs for the bucket loss: an ordinary batch, and the same with one real-world quirk each.

A case is one flat dictionary: the keywords of `bucket_loss`, with the records' fields spelled out.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from twinspec.distill import DRAFT_POSITION_WEIGHTS

Case = dict[str, Any]


def ordinary(
    seed: int = 0,
    *,
    batch: tuple[int, ...] = (2, 5),
    width: int = 6,
    vocabulary: int = 13,
    k: int = 4,
    rank: int = 3,
) -> Case:
    """A batch in which everything is present and valid."""
    rng = np.random.default_rng(seed)
    teacher = rng.dirichlet(np.ones(vocabulary), batch)
    ids = np.argsort(-teacher, axis=-1)[..., :k]
    top = np.take_along_axis(teacher, ids, axis=-1)
    return {
        "hidden": rng.normal(size=(*batch, width)),
        "head": rng.normal(size=(vocabulary, width)) / 2,
        "embed": rng.normal(size=(7, rank)),
        "proj": rng.normal(size=(vocabulary, rank)) / 2,
        "previous": rng.integers(7, size=batch),
        "ids": ids,
        "logp": np.log(top),
        "tail_mass": 1 - top.sum(-1),
        "present": np.ones(batch, bool),
        "labels": rng.integers(vocabulary, size=batch),
        "mask": np.ones(batch, bool),
        "weights": rng.uniform(0.5, 1.5, batch),
    }


def _with_matching_tail(case: Case) -> Case:
    """Gives the tail whatever mass the filled slots leave."""
    return case | {"tail_mass": 1 - (np.exp(case["logp"]) * (case["ids"] >= 0)).sum(-1)}


def _empty_slots() -> Case:
    case = ordinary()
    case["ids"][0, :, 2:] = case["ids"][1, 1, 0] = -1
    case = _with_matching_tail(case)
    case["logp"][0, :2, 2:] = np.nan
    return case


def _buckets_of_mass_zero() -> Case:
    case = ordinary()
    case["logp"][0, :, 1], case["logp"][1, :, 0] = -np.inf, -9999
    return _with_matching_tail(case)


def _repeated_ids() -> Case:
    case = ordinary()
    case["ids"][..., 2] = -1
    case = _with_matching_tail(case)
    case["ids"][0, :, 2], case["ids"][1, :, 2] = case["ids"][0, :, 0], case["ids"][1, :, 1]
    case["logp"][..., 2] = -0.01  # would be the likeliest entry, if it counted
    return case


def _tied_likeliest_ids() -> Case:
    case = ordinary()
    case["logp"][..., :3] = case["logp"][..., 2:3]
    return _with_matching_tail(case)


def _negative_tail() -> Case:
    case = ordinary()
    case["logp"] -= np.log1p(-case["tail_mass"])[..., None]
    return case | {"tail_mass": np.full_like(case["tail_mass"], -1e-7)}


def _whole_vocabulary() -> Case:
    case = ordinary(vocabulary=4)
    return case | {"tail_mass": np.resize([1e-7, -1e-7, 0], case["tail_mass"].shape)}


def _label_fallback() -> Case:
    case = ordinary()
    case["present"][0, :3] = False
    case["ids"][1, :2] = -1
    case["logp"][0, :3] = case["tail_mass"][1, :2] = np.nan
    case["labels"][:, 0] = case["labels"][1, 4] = -100
    return case


def _garbage_under_the_mask() -> Case:
    case = ordinary()
    hidden_away = np.s_[:, 1::2]
    case["mask"][hidden_away] = False
    for name in ("hidden", "logp", "tail_mass", "weights"):
        case[name][hidden_away] = np.nan
    for name, garbage in {"previous": -1, "labels": 99, "ids": 10**6}.items():
        case[name][hidden_away] = garbage
    return case


def _nothing_scored() -> Case:
    case = ordinary()
    return case | {"mask": ~case["mask"]}


def _confident_student() -> Case:
    """The student's tail is far below 1e-16, where `1 - sum` would give 0."""
    case = ordinary()
    case["head"][:4, 0], case["hidden"][..., 0] = 30, 2
    return case | {"ids": np.broadcast_to(np.arange(4), case["ids"].shape)}


def _mixed_dtypes() -> Case:
    case = _garbage_under_the_mask()
    dtypes = {"hidden": np.float16, "logp": ml_dtypes.bfloat16, "ids": np.int32, "mask": np.int32}
    dtypes |= dict.fromkeys(("head", "embed", "proj", "tail_mass", "weights"), np.float32)
    return case | {name: case[name].astype(dtype) for name, dtype in dtypes.items()}


def _every_option() -> Case:
    return _label_fallback() | {
        "bias": np.linspace(-1, 1, 13),
        "weights": np.array(DRAFT_POSITION_WEIGHTS),
        "normalizer": np.array(7.0),
        "fallback_weight": 0.3,
        "ce_weight": 0.2,
        "z_weight": 0.01,
        "logit_scale": 0.7,
        "softcap": 3.0,
        "chunk_size": 3,
    }


def _softened() -> Case:
    """Every term is active, at two temperatures, and each position has its own upstream gradient."""
    case = _every_option() | {"temperature": 2.5, "label_smoothing": 0.15, "reduction": "none"}
    return {name: value for name, value in case.items() if name != "normalizer"}


def _no_teacher() -> Case:
    case = _label_fallback()
    return {name: case[name] for name in ("hidden", "head", "labels")}


CASES: dict[str, Callable[[], Case]] = {
    "ordinary": ordinary,
    "empty slots": _empty_slots,
    "buckets of mass 0": _buckets_of_mass_zero,
    "repeated ids": _repeated_ids,
    "tied likeliest ids": _tied_likeliest_ids,
    "tail below 0": _negative_tail,
    "K = V": _whole_vocabulary,
    "label fallback": _label_fallback,
    "garbage under the mask": _garbage_under_the_mask,
    "nothing scored": _nothing_scored,
    "confident student": _confident_student,
    "mixed dtypes": _mixed_dtypes,
    "every option, in chunks": _every_option,
    "softened, smoothed and unreduced": _softened,
    "no teacher": _no_teacher,
}
# These options act alike under every divergence, so one divergence covers them.
SINGLE_OPTIONS: dict[str, Callable[[], Case]] = {
    "temperature": lambda: ordinary() | {"temperature": 2.0},
    "label smoothing": lambda: _label_fallback() | {"ce_weight": 0.5, "label_smoothing": 0.1},
    "no reduction": lambda: _garbage_under_the_mask() | {"reduction": "none"},
}


def with_head_in(dtype: Any, vocabulary: int) -> Case:
    """A GPU multiplies these without upcasting, and its kernels take long rows in blocks."""
    case = ordinary(batch=(3,), width=8, vocabulary=vocabulary)
    case = {name: x for name, x in case.items() if name not in ("embed", "proj", "previous")}
    narrow = {name: case[name].astype(dtype) for name in ("hidden", "head")}
    single = {name: case[name].astype(np.float32) for name in ("logp", "tail_mass", "weights")}
    return case | narrow | single | {"ce_weight": 0.5}


def teacher_logits() -> dict[str, tuple[Any, ...]]:
    """The arguments of `teacher_top_k`."""
    logits = np.random.default_rng(0).normal(size=(6, 13))
    return {
        "ordinary": (logits, 4),
        "softened": (5 * logits, 4, 2.5),
        "ties": (logits.round(), 5),
        "a tiny tail": (np.where(logits > 0.5, 80, logits), 7),
        "K = V, some ruled out": (np.where(logits < -1, -np.inf, logits), 13),
    }


def restrictions() -> dict[str, tuple[Any, ...]]:
    """The ids, logp and tail of a teacher, and the ids to keep."""
    kept = np.array([11, 2, 3, 7, 0, 5])
    cases = {
        "ordinary": ordinary(),
        "repeated ids": _repeated_ids(),
        "mass 0": _buckets_of_mass_zero(),
    }
    return {name: (c["ids"], c["logp"], c["tail_mass"], kept) for name, c in cases.items()}
