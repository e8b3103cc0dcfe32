"""Chooses between torch's operators and the Triton kernels, and computes a chunk's logits with either."""

import functools
from collections.abc import Sequence
from types import ModuleType

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.devices import on_accelerator
from torch_impl.distill._chunk import Plan, SoftmaxScorer, score_softmax_
from torch_impl.distill._targets import Targets

_MAX_AUTO_K = 1023  # The kernel keeps a row's buckets in registers.


def kernels_for(plan: Plan, targets: Targets) -> ModuleType | None:
    """Returns the module that launches the Triton kernels, or None for torch's operators."""
    backend, ids = plan.settings.backend, targets.ids
    if backend == "auto":
        suits = ids.is_cuda and not plan.shard and ids.shape[1] <= _MAX_AUTO_K
        return _import_kernels() if suits and _triton_runs_on(ids.device) else None
    return _import_kernels() if backend == "triton" else None


def compute_logits_(
    out: Float[Tensor, "C V"],
    chunk: Sequence[tuple[Tensor, Tensor]],
    plan: Plan,
    kernels: ModuleType | None,
) -> SoftmaxScorer:
    """Writes the scaled sum of the products to `out`, and returns the function that scores it."""
    settings = plan.settings
    if kernels and kernels.can_multiply(chunk):
        summaries = kernels.multiply_(chunk, settings.logit_scale, out)
        are_final = settings.temperature == 1 and settings.softcap is None
        return functools.partial(kernels.score_softmax_, summaries=summaries if are_final else None)
    # On an accelerator the head comes last, since its long product hides the reading of `out`.
    for index, (features, matrix) in enumerate(chunk[::-1] if on_accelerator(out) else chunk):
        addmm_(out, features, matrix.T, settings.logit_scale, overwrite=index == 0)
    return kernels.score_softmax_ if kernels else score_softmax_


def addmm_(
    out: Float[Tensor, "I K"],
    left: Float[Tensor, "I J"],
    right: Float[Tensor, "J K"],
    scale: float,
    *,
    overwrite: bool,
) -> None:
    """Multiplies in the dtype of `out`, whatever that of the factors."""
    beta = 0 if overwrite else 1
    if left.dtype != out.dtype and left.is_cuda:
        torch.addmm(out, left, right, out.dtype, beta=beta, alpha=scale, out=out)
    else:
        left, right = left.to(out.dtype), right.to(out.dtype)
        torch.addmm(out, left, right, beta=beta, alpha=scale, out=out)


def _import_kernels() -> ModuleType:
    try:
        from torch_impl.distill import _triton_chunk
    except ModuleNotFoundError as error:
        raise ValueError(f"backend is 'triton', which needs the gpu extra: {error}") from None
    return _triton_chunk


def _triton_runs_on(device: torch.device) -> bool:
    """Triton supports compute capability 8 and up. The kernels have not been run on AMD's GPUs."""
    is_supported = not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_supported and _triton_starts()


@functools.cache
def _triton_starts() -> bool:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
        return bool(_import_kernels().is_compiled())
    except Exception:  # It builds its driver with a C compiler, which many containers lack.
        return False
