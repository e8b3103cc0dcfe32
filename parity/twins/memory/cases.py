"""Inputs for the memories' checks. Whatever is masked holds NaN."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from twinspec.memory import Port

Case = dict[str, Any]

LAYER: dict[str, Any] = {
    "dim": 6,
    "heads": 2,
    "depth": 2,
    "hidden": 4,
    "chunk_size": 3,
    "conv_size": 3,
}
PORTS = {"language": Port(5), "vision": Port(4, temporal=False)}
PORT_DIM = 3
PAIRS = 4
SLOTS = 3
POLICY_TEMPERATURE = 0.7
ADAPTER: dict[str, Any] = {
    "layers": {"first": (3, 4), "second": (4, 3)},
    "rank": 2,
    "max_norm": 0.5,
}
# Documents of one token and of several chunks, ending inside a chunk and at its end. An id may recur.
_SEGMENTS = np.array(
    [
        [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0],
        [5, 4, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3],
        [0, 1, 1, 2, 2, 3, 3, 3, 3, 3, 3, 3],
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9],
        [0, 1, 2, 3, 4, 4, 5, 6, 7, 7, 7, 7],
    ]
)


def scan_case(
    depth: int = 2,
    chunk_size: int = 4,
    *,
    length: int = 11,
    masked: bool = False,
    extreme: bool = False,
) -> Case:
    """`extreme` sets two thirds of the gates to exactly 0 or 1."""
    rng = np.random.default_rng(0)
    mask = _mask(length) if masked else np.ones((2, length), bool)
    shapes = itertools.pairwise([3, *[5] * (depth - 1), 2])
    tokens = {
        name: 0.3 * rng.standard_normal((*mask.shape, width))
        for name, width in zip("qkv", (3, 3, 2), strict=True)
    }
    for name, maximum in {"lr": 0.2, "momentum": 0.9, "decay": 0.2}.items():
        gates: list[Any] = [rng.uniform(0, maximum, mask.shape), 0, 1]
        tokens[name] = np.choose(rng.integers(0, 3 if extreme else 1, mask.shape), gates)
    weights = [0.6 * rng.standard_normal((len(mask), *shape)) for shape in shapes]
    return {name: _nan_where_masked(x, mask) for name, x in tokens.items()} | {
        "weights": weights,
        "mask": mask,
        "chunk_size": chunk_size,
    }


def packed_scan_case(depth: int = 2, chunk_size: int = 4) -> Case:
    case = scan_case(depth, chunk_size, length=len(_SEGMENTS[0]), masked=True)
    initial = [0.6 * np.cos(1 + x) for x in case["weights"]]
    return case | {"segment_ids": np.where(case["mask"], _SEGMENTS, -7), "initial": initial}


def packed_layer_case() -> Case:
    return layer_case(masked=True) | {"segment_ids": _SEGMENTS[:, :8]}


def layer_case(*, masked: bool = False) -> Case:
    rng = np.random.default_rng(0)
    mask = _mask(8) if masked else np.ones((2, 8), bool)
    shapes = {
        "qkv.weight": (18, 6),
        "taps": (3, 18),
        "gates.weight": (6, 6),
        "gate_bias": (2, 3),
        "initial.0": (2, 3, 4),
        "initial.1": (2, 4, 3),
        "output_gate.weight": (6, 6),
        "output_gate.bias": (6,),
        "output.weight": (6, 6),
    }
    return {
        "params": _normal(rng, shapes),
        "x": _nan_where_masked(rng.standard_normal((*mask.shape, 6)), mask),
        "mask": mask,
    }


def ports_case() -> Case:
    """Examples with both ports, one port, a lone token, and nothing."""
    rng = np.random.default_rng(0)
    shapes = {"gates": (3,), "initial.0": (3, 12), "initial.1": (12, 3)}
    observed = {"language": _mask(12), "vision": np.arange(5) < np.array([[5], [0], [1], [0], [2]])}
    observed["language"][3, 4] = True
    features = {}
    for name, port in PORTS.items():
        sizes = {
            "input": (port.width, PORT_DIM),
            "output": (PORT_DIM, port.width),
            "gate": (port.width,),
        }
        shapes |= {f"projections.{name}.{part}": shape for part, shape in sizes.items()}
        features[name] = _nan_where_masked(
            rng.standard_normal((*observed[name].shape, port.width)), observed[name]
        )
    return {"params": _normal(rng, shapes), "features": features, "observed": observed}


def reader_case() -> Case:
    """Four query heads on two key heads. Some examples lack a prompt or an answer."""
    rng = np.random.default_rng(0)
    observed = _mask(9)
    answers = _mask(4)[::-1].copy()
    observed[4, 2:] = False
    q, k, v = (
        _nan_where_masked(rng.standard_normal((*mask.shape, heads, width)), mask).swapaxes(1, 2)
        for mask, heads, width in ((answers, 4, 3), (observed, 2, 3), (observed, 2, 2))
    )
    return {
        "params": _normal(rng, {"sharpness": (4,)}),
        "q": q,
        "k": k,
        "v": v,
        "observed": observed,
        "answers": answers,
    }


def adapter_case() -> Case:
    """One example's gradient is clipped, and the other's is not."""
    rng = np.random.default_rng(0)
    shapes = {"down.0": (3, 2), "down.1": (4, 2), "up.0": (2, 4), "up.1": (2, 3), "log_rate": (1,)}
    source, question = rng.standard_normal((2, 2, 5, 3)) * [[[3]], [[0.1]]]
    base = [rng.normal(0, 0.5, shape) for shape in ADAPTER["layers"].values()]
    return {"params": _normal(rng, shapes), "base": base, "source": source, "question": question}


def joint_case() -> Case:
    mask = _mask(8)
    labels = np.where(mask & np.isin(np.arange(8), [2, 3, 6]), 7, -100)
    memory = _nan_where_masked(np.linspace(1, 2, 5), mask.sum(axis=1) > 0)
    return {
        "supervised": np.array(1.5),
        "memory": memory,
        "labels": labels,
        "mask": mask,
        "items": 20,
    }


def policy_case() -> Case:
    rng = np.random.default_rng(0)
    mask = _mask(3)
    shapes = {"question": (2,), "reads": (3, 4), "nll": (5,)}
    case = {name: rng.standard_normal((*mask.shape, *shape)) for name, shape in shapes.items()}
    return case | {
        "nll": _nan_where_masked(case["nll"], mask),
        "weights": rng.normal(size=(9, 5)),
        "mask": mask,
    }


SCAN_CASES: dict[str, Callable[[], Case]] = {
    "linear, token by token": partial(scan_case, 1, 1),
    "whole chunks": partial(scan_case, 2, 4, length=8),
    "three layers, a broken chunk": partial(scan_case, 3, 4),
    "shorter than a chunk": partial(scan_case, 2, 64),
    "gates of 0 and 1": partial(scan_case, 2, 3, extreme=True),
    "masked": partial(scan_case, 2, 3, masked=True),
    "packed": packed_scan_case,
    "damped": lambda: scan_case(3, 4) | {"max_gradient": 0.1},
}


def _mask(length: int) -> np.ndarray:
    """Rows padded on the left, on the right, in between, throughout, and not at all."""
    at = np.arange(length)
    return np.stack([at >= length // 3, at < length // 2 + 1, at % 3 != 1, at < 0, at >= 0])


def _nan_where_masked(array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    array[~mask] = np.nan
    return array


def _normal(rng: np.random.Generator, shapes: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
