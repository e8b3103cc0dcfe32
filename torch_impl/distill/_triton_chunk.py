"""Launches the Triton kernels that stand in for a chunk's logits and for `_chunk.score_softmax_`."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import triton
from jaxtyping import Float
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_impl.distill import _kernels, _tile_kernels
from torch_impl.distill._buckets import Terms
from torch_impl.distill._targets import Targets

_DESCRIPTOR_ALIGNMENT = 16  # bytes
_INTERPRETED_PROGRAMS = 3


def is_compiled() -> bool:
    """Returns False under `TRITON_INTERPRET=1`."""
    return isinstance(_kernels.score_rows, triton.JITFunction)


def can_multiply(chunk: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Returns whether `multiply_` takes these products. Its blocks are sized for Hopper."""
    factors = [factor for product in chunk for factor in product]
    first = factors[0]
    return (
        is_compiled()  # Triton's own interpreter has no arithmetic for bfloat16.
        and (not first.is_cuda or _is_hopper(first.device))
        and first.dtype in (torch.bfloat16, torch.float16)
        and all(x.dtype == first.dtype and _has_descriptor(x) for x in factors)
    )


def multiply_(
    chunk: Sequence[tuple[Tensor, Tensor]], scale: float, out: Float[Tensor, "C V"]
) -> Float[Tensor, "C tiles 2"]:
    """Writes the scaled sum of one or two products to `out`, and returns each tile's summary."""
    tile, height, depth = _tile_kernels.TILE, _tile_kernels.ROWS, _tile_kernels.DEPTH
    describe, summaries = TensorDescriptor.from_tensor, _empty_summaries(out)
    pairs = [(describe(x, [height, depth]), describe(y, [2 * tile, depth])) for x, y in chunk]
    steps = [triton.cdiv(features.shape[1], depth) for features, _ in chunk]
    programs = _INTERPRETED_PROGRAMS
    if out.is_cuda:
        programs = torch.cuda.get_device_properties(out.device).multi_processor_count
    with _launching_on(out.device):
        _tile_kernels.multiply[(programs,)](
            *pairs[0],
            *pairs[-1],
            describe(out, [height, tile]),
            summaries,
            len(out),
            float(scale),
            STEPS=steps[0],
            MORE_STEPS=sum(steps[1:]),
            VOCABULARY=out.shape[1],
            TILE=tile,
            ROWS=height,
            DEPTH=depth,
            num_warps=_tile_kernels.WARPS,
            num_stages=_tile_kernels.STAGES,
        )
    return summaries


def score_softmax_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    shard: None,
    softcap: float | None,
    grad_dtype: torch.dtype,
    summaries: Float[Tensor, "C tiles 2"] | None = None,
) -> tuple[Float[Tensor, "C 3"], Float[Tensor, "C V"]]:
    """Also casts the gradient. `summaries` of these very logits save one pass over them."""
    if softcap is not None:
        logits.div_(softcap).tanh_()
    (rows, vocabulary), k = logits.shape, targets.ids.shape[1]
    # A 16-bit gradient takes the second half of its row, which the kernel has read by then.
    padded = logits.as_strided((rows, logits.stride(0)), logits.stride())
    out = padded.view(grad_dtype)[:, -padded.shape[1] :][:, :vocabulary]
    scores, tile = logits.new_empty(rows, 3), _tile_kernels.TILE
    by_row = targets.ids, targets.filled, targets.log_p, targets.label, targets.label_weight, weight
    with _launching_on(logits.device):
        _kernels.score_rows[(rows,)](
            logits,
            logits.stride(0),
            out,
            out.stride(0),
            scores,
            _empty_summaries(logits) if summaries is None else summaries,
            *(None if x is None else x.contiguous() for x in by_row),
            logits.mean(-1) if terms.label_smoothing else None,
            float(softcap or 1),
            float(terms.z_weight),
            float(terms.label_smoothing),
            DIVERGENCE=terms.divergence,
            CAPPED=softcap is not None,
            SUMMARISED=summaries is not None,
            K=k,
            SLOTS=triton.next_power_of_2(k + 1),
            VOCABULARY=vocabulary,
            TILE=tile,
            PADDED_TILES=triton.next_power_of_2(triton.cdiv(vocabulary, tile)),
            BLOCK=max(tile, min(_kernels.BLOCK, triton.next_power_of_2(vocabulary))),
            num_warps=_kernels.WARPS,
        )
    return scores, out


def _empty_summaries(logits: Float[Tensor, "C V"]) -> Float[Tensor, "C tiles 2"]:
    return logits.new_empty(len(logits), triton.cdiv(logits.shape[1], _tile_kernels.TILE), 2)


def _is_hopper(device: torch.device) -> bool:
    """AMD's Instinct GPUs report a capability of 9 too."""
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def _has_descriptor(factor: Float[Tensor, "I J"]) -> bool:
    row_bytes = factor.stride(0) * factor.element_size()
    is_aligned = not (
        factor.data_ptr() % _DESCRIPTOR_ALIGNMENT or row_bytes % _DESCRIPTOR_ALIGNMENT
    )
    return is_aligned and factor.stride(1) == 1 and 0 < factor.shape[1] <= factor.stride(0)


@contextlib.contextmanager
def _launching_on(device: torch.device) -> Iterator[None]:
    """Off a GPU, a launch works only in an interpreter: Triton's own, or the parity harness's."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            yield
        return
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"backend is 'triton', but the tensors are on {device}; move them to a GPU, or "
            "set TRITON_INTERPRET=1 before Python starts"
        ) from error
