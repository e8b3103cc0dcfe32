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
    maxima: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row's maximum and `sum(exp(logit - max))`, in one pass (Milakov and Gimelshein, 2018)."""
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(scale)
    row_max = tl.full((), float("-inf"), factor.dtype)
    total = tl.zeros((), factor.dtype)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = factor * tl.load(logits + row * stride + columns, columns < VOCABULARY, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(z))
        shift = tl.where(new_max == float("-inf"), 0, new_max)
        total = total * tl.exp(row_max - shift) + tl.sum(tl.exp(z - shift))
        row_max = new_max
    tl.store(maxima + row, row_max)
    tl.store(sums + row, total)


@triton.jit  # type: ignore[untyped-decorator]
def write_gradient(
    logits: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tensor,
    tail_grads: tl.tensor,
    uniform_grads: tl.tensor,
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
    """`tail_grad * exp(logit - shift) - uniform_grad`, and `values` at the `ids` that are not -1.

    `out` is the storage of `logits`. In a lower precision its rows start at the same addresses.
    """
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(scale)
    shift = tl.load(shifts + row)
    tail_grad = tl.load(tail_grads + row)
    uniform_grad = tl.load(uniform_grads + row)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        stored = tl.load(logits + row * stride + columns, columns < VOCABULARY, float("-inf"))
        gradient = tail_grad * tl.exp(factor * stored - shift) - uniform_grad
        if CAPPED:
            tanh = tl.maximum(stored, -1)
            gradient *= (1 - tanh) * (1 + tanh)
        tl.debug_barrier()  # A 16-bit store overwrites numbers that other threads load.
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
