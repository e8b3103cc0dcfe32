"""The Triton kernel that scores the logits, with one program for each row.

A program takes the tail's statistics from the summaries of the row's tiles, scores the buckets in
registers, and overwrites the row with its gradient. The formulas are those of `_buckets` and
`_divergences`.

The vocabulary's size is a constant, since Triton 3.6's interpreter cannot loop up to an argument under
NumPy 2.5.
"""

import math

import triton
import triton.language as tl

from torch_impl.distill._tile_kernels import store_summaries
from twinspec.distill import REVERSE_KL_FLOOR

BLOCK = 4096
WARPS = 8

_LOG_FLOOR = tl.constexpr(math.log(REVERSE_KL_FLOOR))
_LOG_2 = tl.constexpr(math.log(2))


@triton.jit  # type: ignore[untyped-decorator]
def score_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scores: tl.tensor,
    summaries: tl.tensor,
    ids: tl.tensor,
    filled: tl.tensor,
    log_ps: tl.tensor,
    labels: tl.tensor,
    label_weights: tl.tensor,
    weights: tl.tensor,
    means: tl.tensor,
    scale: tl.float64,
    z_weight: tl.float64,
    smoothing: tl.float64,
    DIVERGENCE: tl.constexpr,
    CAPPED: tl.constexpr,
    SUMMARISED: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each score's three parts and, with `weights`, the gradient of `weight * score` to `out`.

    A logit is `scale` times the stored number, which under a soft cap is its tanh. `means` holds each
    row's mean, or is None without smoothing. Each row of `out` ends where that of `logits` does.
    Unless `SUMMARISED`, `summaries` is only scratch memory.
    """
    row = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = logits.dtype.element_ty
    TILES: tl.constexpr = (VOCABULARY + TILE - 1) // TILE
    logits += row * stride
    summaries += 2 * row * TILES
    factor, z_factor = tl.full((), scale, dtype), tl.full((), z_weight, dtype)
    smoothed = tl.full((), smoothing, dtype)

    # Slot K is the tail. Setting the teacher's ids to -inf leaves the tail in the row.
    slot = tl.arange(0, SLOTS)
    is_top = tl.load(filled + row * K + slot, slot < K, 0) != 0
    top_ids = tl.load(ids + row * K + slot, is_top, -1)
    label, label_weight = tl.load(labels + row), tl.load(label_weights + row)
    top, at_label = tl.load(logits + top_ids, is_top, float("-inf")), tl.load(logits + label)
    tl.debug_barrier()
    tl.store(logits + top_ids, float("-inf"), is_top)
    tl.debug_barrier()
    for start in range(0, K if SUMMARISED else TILES, BLOCK // TILE):
        tiles = start + tl.arange(0, BLOCK // TILE)
        if SUMMARISED:  # Only the tiles of those ids have changed.
            tiles = tl.load(ids + row * K + tiles, tiles < K, TILES * TILE).to(tl.int32) // TILE
        _summarise(logits, summaries, tiles, factor, VOCABULARY, TILE)
    tl.debug_barrier()
    every_tile = tl.arange(0, PADDED_TILES)
    tail_max, tail_sum = _merge(summaries + 2 * every_tile, every_tile < TILES)

    # Everything is relative to the row's maximum, so a large common offset loses no precision.
    row_max = tl.maximum(tl.max(factor * top), tail_max)
    buckets = tl.where(slot == K, tail_max - row_max + tl.log(tail_sum), factor * top - row_max)
    log_total = tl.log(tl.sum(tl.exp(buckets)))
    log_q, log_sum_exp = buckets - log_total, row_max + log_total
    log_p = tl.load(log_ps + row * (K + 1) + slot, slot <= K, float("-inf"))
    terms, d_log_q = _divergence(log_p, log_q, slot, K, DIVERGENCE)
    target = at_label
    if means is not None:
        target = (1 - smoothed) * at_label + smoothed * tl.load(means + row)
    cross_entropy = log_total - (factor * target - row_max)
    tl.store(scores + 3 * row, tl.sum(terms))
    tl.store(scores + 3 * row + 1, tl.where(label_weight == 0, 0, label_weight * cross_entropy))
    tl.store(scores + 3 * row + 2, tl.where(z_factor == 0, 0, z_factor * log_sum_exp * log_sum_exp))

    if weights is not None:
        out += row * out_stride
        weight = tl.load(weights + row)
        d_log_sum_exp = label_weight + 2 * z_factor * log_sum_exp - tl.sum(d_log_q)
        d_buckets = weight * (d_log_q + d_log_sum_exp * tl.exp(log_q))
        d_tail = tl.sum(tl.where(slot == K, d_buckets, 0)) / tail_sum
        d_uniform = weight * label_weight * smoothed / VOCABULARY
        shift = tl.where(tail_max == float("-inf"), 0, tail_max)
        # The row's end comes first, since it was read last and may still be in the cache.
        for index in range(0, VOCABULARY, BLOCK):
            columns = (VOCABULARY - 1) // BLOCK * BLOCK - index + tl.arange(0, BLOCK)
            stored = tl.load(logits + columns, columns < VOCABULARY, float("-inf"))
            gradient = d_tail * tl.exp(factor * stored - shift) - d_uniform
            tl.debug_barrier()  # A 16-bit store overwrites numbers that other threads load.
            _store(out + columns, gradient, stored, columns < VOCABULARY, CAPPED)
        tl.debug_barrier()

        # The teacher's ids and the label get their whole gradient at once, so it is rounded only once.
        # Slot K now stands for the label, if that is in the tail.
        is_label = (slot == K) & (tl.sum((top_ids == label).to(tl.int32)) == 0)
        special = tl.where(is_label, label, top_ids)
        values = tl.where(is_label, d_tail * tl.exp(factor * at_label - shift), d_buckets)
        values -= tl.where(special == label, weight * label_weight * (1 - smoothed), 0) + d_uniform
        _store(out + special, values, tl.where(is_label, at_label, top), is_top | is_label, CAPPED)


@triton.jit  # type: ignore[untyped-decorator]
def _summarise(
    logits: tl.tensor,
    summaries: tl.tensor,
    tiles: tl.tensor,
    factor: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes the summaries of the row's `tiles`, except those past its end."""
    columns = tiles[:, None] * TILE + tl.arange(0, TILE)
    z = factor * tl.load(logits + columns, columns < VOCABULARY, float("-inf"))
    store_summaries(summaries + 2 * tiles, z, tiles * TILE < VOCABULARY)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(summaries: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maximum and `sum(exp(logit - max))` of all the tiles (Milakov and Gimelshein, 2018)."""
    maxima, sums = tl.load(summaries, mask, float("-inf")), tl.load(summaries + 1, mask, 0)
    largest = tl.max(maxima)
    total = tl.sum(sums * tl.exp(maxima - tl.where(largest == float("-inf"), 0, largest)))
    return largest, tl.where(total < 1, 1, total)  # below 1 only if the tail is empty


@triton.jit  # type: ignore[untyped-decorator]
def _divergence(
    log_p: tl.tensor, log_q: tl.tensor, slot: tl.tensor, K: tl.constexpr, NAME: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each bucket's term, and the derivative of their sum in its `log q`."""
    p, q = tl.exp(log_p), tl.exp(log_q)
    if NAME == "kl":
        terms, d_log_q = _relative_entropy(log_p, log_q), -p
    elif NAME == "tvd":
        terms, d_log_q = tl.abs(q - p) / 2, tl.where(q == p, 0, tl.where(q > p, q, -q)) / 2
    elif NAME == "ace":
        is_likeliest = slot == tl.argmax(tl.where(slot < K, log_p, float("-inf")), 0)
        terms, d_log_q = tl.where(is_likeliest, -log_q, 0), -is_likeliest.to(q.dtype)
    elif NAME == "reverse_kl":
        terms = _relative_entropy(log_q, tl.maximum(log_p, tl.full((), _LOG_FLOOR, q.dtype)))
        d_log_q = terms
    else:
        larger, smaller = tl.maximum(log_p, log_q), tl.minimum(log_p, log_q)
        log_m = larger + tl.log(1 + tl.exp(smaller - larger)) - tl.full((), _LOG_2, q.dtype)
        d_log_q = _relative_entropy(log_q, log_m) / 2
        terms = _relative_entropy(log_p, log_m) / 2 + d_log_q
    return terms, d_log_q


@triton.jit  # type: ignore[untyped-decorator]
def _relative_entropy(log_a: tl.tensor, log_b: tl.tensor) -> tl.tensor:
    a = tl.exp(log_a)
    return tl.where(a == 0, 0, a * (log_a - log_b))


@triton.jit  # type: ignore[untyped-decorator]
def _store(
    out: tl.tensor, gradient: tl.tensor, stored: tl.tensor, mask: tl.tensor, CAPPED: tl.constexpr
) -> None:
    if CAPPED:
        tanh = tl.maximum(stored, -1)
        gradient *= (1 - tanh) * (1 + tanh)
    tl.store(out, gradient.to(out.dtype.element_ty), mask)
