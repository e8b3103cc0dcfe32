"""Causal attention in 16 bits with an online softmax (Dao et al., 2022), as a subject for checks."""

from typing import Any

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

BLOCK = 32

Heads = Float[Tensor, "B H N D"]


@triton.jit  # type: ignore[untyped-decorator]
def attend(
    Q: Any, K: Any, V: Any, Out: Any, Lse: Any, scale: Any, n: Any, D: tl.constexpr, B: tl.constexpr
) -> None:
    head = tl.program_id(1) * n
    rows = tl.program_id(0) * B + tl.arange(0, B)
    at_rows = (head + rows[:, None]) * D + tl.arange(0, D)[None, :]
    q = tl.load(Q + at_rows, mask=rows[:, None] < n, other=0.0)
    top = tl.full([B], -float("inf"), tl.float32)
    total = tl.zeros([B], tl.float32)
    acc = tl.zeros([B, D], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * B, B):
        columns = start + tl.arange(0, B)
        at_columns = (head + columns[:, None]) * D + tl.arange(0, D)[None, :]
        k = tl.load(K + at_columns, mask=columns[:, None] < n, other=0.0)
        v = tl.load(V + at_columns, mask=columns[:, None] < n, other=0.0)
        scores = tl.dot(q, tl.trans(k)) * (scale * 1.44269504)
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = acc * shrink[:, None] + tl.dot(p.to(v.dtype), v)
        top = new_top
    tl.store(Out + at_rows, acc / total[:, None], mask=rows[:, None] < n)
    tl.store(Lse + head + rows, top + tl.log2(total), mask=rows < n)


@triton.jit  # type: ignore[untyped-decorator]
def attend_backward(
    inputs: Any, saved: Any, gradients: Any, scale: Any, n: Any, D: tl.constexpr, B: tl.constexpr
) -> None:
    (Q, K, V), (Upstream, Lse, Delta), (DQ, DK, DV) = inputs, saved, gradients
    head = tl.program_id(1) * n
    columns = tl.program_id(0) * B + tl.arange(0, B)
    at_columns = (head + columns[:, None]) * D + tl.arange(0, D)[None, :]
    k = tl.load(K + at_columns, mask=columns[:, None] < n, other=0.0)
    v = tl.load(V + at_columns, mask=columns[:, None] < n, other=0.0)
    dk = tl.zeros([B, D], tl.float32)
    dv = tl.zeros([B, D], tl.float32)
    for start in range(tl.program_id(0) * B, n, B):
        rows = start + tl.arange(0, B)
        at_rows = (head + rows[:, None]) * D + tl.arange(0, D)[None, :]
        q = tl.load(Q + at_rows, mask=rows[:, None] < n, other=0.0)
        upstream = tl.load(Upstream + at_rows, mask=rows[:, None] < n, other=0.0)
        lse = tl.load(Lse + head + rows, mask=rows < n, other=0.0)
        delta = tl.load(Delta + head + rows, mask=rows < n, other=0.0)
        p = tl.exp2(tl.dot(q, tl.trans(k)) * (scale * 1.44269504) - lse[:, None])
        p = tl.where(columns[None, :] <= rows[:, None], p, 0.0)
        dv += tl.dot(tl.trans(p).to(v.dtype), upstream)
        ds = p * (tl.dot(upstream, tl.trans(v)) - delta[:, None])
        dk += tl.dot(tl.trans(ds).to(q.dtype), q)
        tl.atomic_add(DQ + at_rows, tl.dot(ds.to(k.dtype), k) * scale, mask=rows[:, None] < n)
    tl.store(DK + at_columns, dk * scale, mask=columns[:, None] < n)
    tl.store(DV + at_columns, dv, mask=columns[:, None] < n)


class FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Heads, k: Heads, v: Heads) -> Heads:
        assert q.dtype in (torch.float32, torch.float16, torch.bfloat16)
        q, k, v = (x.contiguous() for x in (q, k, v))
        batch, heads, n, width = q.shape
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        grid = (triton.cdiv(n, BLOCK), batch * heads)
        attend[grid](q, k, v, out, lse, width**-0.5, n, width, BLOCK)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *upstreams: Heads) -> tuple[Heads, Heads, Heads]:
        q, k, v, out, lse = ctx.saved_tensors
        batch, heads, n, width = q.shape
        upstream = upstreams[0].contiguous()
        delta = (upstream.float() * out.float()).sum(-1)
        dq = torch.zeros_like(q, dtype=torch.float32)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        blocks = (triton.cdiv(n, BLOCK), batch * heads)
        tensors = (q, k, v), (upstream, lse, delta), (dq, dk, dv)
        attend_backward[blocks](*tensors, width**-0.5, n, width, BLOCK)
        return dq.to(q.dtype), dk, dv
