"""Two Triton kernels, with one program for each row of logits: one reads it, the other rewrites it.

A logit is `scale` times the stored number, which under a soft cap is its tanh. The vocabulary's
size is a constant, since Triton 3.6's interpreter cannot loop up to an argument under NumPy 2.5.
"""

import triton
import triton.language as tl

BLOCK = 8192
WARPS = 16


@triton.jit  # type: ignore[untyped-decorator]
def tail_statistics(
    logits: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row's peak and `sum(exp(logit - peak))`, in one pass (Milakov and Gimelshein, 2018)."""
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(scale)
    peak = tl.full((), float("-inf"), factor.dtype)
    total = tl.zeros((), factor.dtype)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = factor * tl.load(logits + row * stride + columns, columns < VOCABULARY, float("-inf"))
        higher = tl.maximum(peak, tl.max(z))
        shift = tl.where(higher == float("-inf"), 0, higher)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(z - shift))
        peak = higher
    tl.store(peaks + row, peak)
    tl.store(sums + row, total)


@triton.jit  # type: ignore[untyped-decorator]
def write_gradient(
    logits: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tensor,
    tail_slopes: tl.tensor,
    spreads: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    CAPPED: tl.constexpr,
    SLOTS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`tail_slope * exp(logit - shift) - spread`, and `values` at the `ids` that are not -1.

    `out` is the storage of `logits`. In a narrower dtype its rows start at the same places.
    """
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(scale)
    shift = tl.load(shifts + row)
    tail_slope = tl.load(tail_slopes + row)
    spread = tl.load(spreads + row)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        stored = tl.load(logits + row * stride + columns, columns < VOCABULARY, float("-inf"))
        gradient = tail_slope * tl.exp(factor * stored - shift) - spread
        if CAPPED:
            squashed = tl.maximum(stored, -1)
            gradient *= (1 - squashed) * (1 + squashed)
        tl.debug_barrier()  # a narrower store covers numbers that other threads load
        tl.store(
            out + row * out_stride + columns,
            gradient.to(out.dtype.element_ty),
            columns < VOCABULARY,
        )
    tl.debug_barrier()
    slot = tl.arange(0, SLOTS)
    column = tl.load(ids + row * slots + slot, slot < slots, -1)
    value = tl.load(values + row * slots + slot, slot < slots, 0)
    tl.store(out + row * out_stride + column, value.to(out.dtype.element_ty), column >= 0)
