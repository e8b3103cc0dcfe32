"""`_chunk.score_softmax_` as one Triton kernel, which also casts the gradient."""

import contextlib
from collections.abc import Iterator

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _kernels
from torch_impl.distill._buckets import Terms
from torch_impl.distill._targets import Targets


def score_softmax_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    shard: None,
    softcap: float | None,
    grad_dtype: torch.dtype,
) -> tuple[Float[Tensor, "C 3"], Float[Tensor, "C V"]]:
    if softcap is not None:
        logits.div_(softcap).tanh_()
    (rows, vocabulary), k = logits.shape, targets.ids.shape[1]
    # A 16-bit gradient takes the second half of its row, which the kernel has read by then.
    padded = logits.as_strided((rows, logits.stride(0)), logits.stride())
    out = padded.view(grad_dtype)[:, -padded.shape[1] :][:, :vocabulary]
    scores = logits.new_empty(rows, 3)
    by_row = targets.ids, targets.filled, targets.log_p, targets.label, targets.label_weight, weight
    with torch.cuda.device(logits.device) if logits.is_cuda else _interpreted(logits.device):
        _kernels.score_rows[(rows,)](
            logits,
            logits.stride(0),
            out,
            out.stride(0),
            scores,
            *(None if x is None else x.contiguous() for x in by_row),
            logits.mean(-1) if terms.label_smoothing else None,
            float(softcap or 1),
            float(terms.z_weight),
            float(terms.label_smoothing),
            DIVERGENCE=terms.divergence,
            CAPPED=softcap is not None,
            K=k,
            SLOTS=triton.next_power_of_2(k + 1),
            VOCABULARY=vocabulary,
            BLOCK=min(_kernels.BLOCK, triton.next_power_of_2(vocabulary)),
            num_warps=_kernels.WARPS,
        )
    return scores, out


@contextlib.contextmanager
def _interpreted(device: torch.device) -> Iterator[None]:
    """Off a GPU, a launch works only in an interpreter: Triton's own, or the parity harness's."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"backend is 'triton', but the tensors are on {device}; move them to a GPU, or "
            "set TRITON_INTERPRET=1 before Python starts"
        ) from error
