"""Runs `check_gradients` beside `gradcheck` on the samples that torch keeps for its own operators."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import parity

_MAX_SIZE = 400  # gradcheck runs the operator twice for each element


def verdicts(samples: int, every: int) -> Iterator[tuple[str, str]]:
    """The operator and the harness's verdict, for each sample with an output that `gradcheck` passes."""
    with warnings.catch_warnings(action="ignore"):
        operators = import_module("torch.testing._internal.common_methods_invocations").op_db
        for info in operators[::every]:
            if info.supports_autograd and torch.float64 in info.supported_backward_dtypes("cpu"):
                torch.manual_seed(0)
                drawn = info.sample_inputs("cpu", torch.float64, requires_grad=True)
                found = filter(None, (_verdict(info, one) for one in itertools.islice(drawn, 8)))
                yield from ((info.full_name, one) for one in itertools.islice(found, samples))


def _verdict(info: Any, sample: Any) -> str | None:
    pytree = import_module("torch.utils._pytree")
    flat, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    varied = [at for at, x in enumerate(flat) if isinstance(x, Tensor) and x.requires_grad]

    def call(*xs: Tensor) -> Any:
        given = dict(zip(varied, xs, strict=True))
        first, args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(flat)])
        found = info.gradcheck_wrapper(info.op, first, *args, **kwargs)
        return sample.output_process_fn_grad(found)

    tensors = [flat[at] for at in varied]
    passes = False
    if 0 < sum(x.numel() for x in tensors) <= _MAX_SIZE:
        with suppress(Exception):
            passes = torch.autograd.gradcheck(call, tensors, raise_exception=False)
    if not (
        passes and any(y.numel() for y in pytree.tree_leaves(call(*tensors)) if torch.is_tensor(y))
    ):
        return None
    return parity.check_gradients(call, *tensors).verdict
