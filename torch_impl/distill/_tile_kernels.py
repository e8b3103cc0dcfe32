"""The Triton kernel that computes the logits, and summarises each tile of them while it holds it.

A tile is `TILE` consecutive logits of one row. Its summary is their maximum and `sum(exp(logit - max))`.
"""

import triton
import triton.language as tl

TILE = 128  # which one warp reduces
# A block of the product is `ROWS` by two tiles. These suit the shared memory of compute capability 9.
ROWS, DEPTH = 128, 64
WARPS, STAGES = 8, 3

_CACHED_BLOCKS = tl.constexpr(16)  # of rows, which stay in the L2 cache while the matrix passes


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def multiply(
    features: tl.tensor_descriptor,
    matrix: tl.tensor_descriptor,
    more_features: tl.tensor_descriptor,
    more_matrix: tl.tensor_descriptor,
    logits: tl.tensor_descriptor,
    summaries: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    STEPS: tl.constexpr,
    MORE_STEPS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes `scale * (features @ matrix.T + more_features @ more_matrix.T)`, and its summaries.

    Each product takes its steps of `DEPTH`. A descriptor reads 0 past an edge, and writes nothing there.
    """
    TILES: tl.constexpr = (VOCABULARY + TILE - 1) // TILE
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(TILES, 2)
    # With one flat loop over both products, the next block loads while this one is stored.
    for block in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        i, j = tl.swizzle2d(block // across, block % across, down, across, _CACHED_BLOCKS)
        total = tl.zeros((ROWS, 2 * TILE), tl.float32)
        for step in range(STEPS + MORE_STEPS):
            left, right, at = features, matrix, step * DEPTH
            if MORE_STEPS > 0 and step >= STEPS:
                left, right, at = more_features, more_matrix, (step - STEPS) * DEPTH
            total = tl.dot(left.load([i * ROWS, at]), right.load([2 * j * TILE, at]).T, total)
        halves = (scale * total).reshape(ROWS, 2, TILE).permute(0, 2, 1).split()
        row = i * ROWS + tl.arange(0, ROWS)
        for half in tl.static_range(2):
            tile, z = 2 * j + half, halves[half]
            logits.store([i * ROWS, tile * TILE], z)
            if VOCABULARY % TILE:
                z = tl.where(tile * TILE + tl.arange(0, TILE) < VOCABULARY, z, float("-inf"))
            place = summaries + 2 * (row.to(tl.int64) * TILES + tile)
            store_summaries(place, z, (row < rows) & (tile < TILES))


@triton.jit  # type: ignore[untyped-decorator]
def store_summaries(summaries: tl.tensor, tiles: tl.tensor, mask: tl.tensor) -> None:
    """Each row of `tiles` is one tile."""
    largest = tl.max(tiles, 1)
    shift = tl.where(largest == float("-inf"), 0, largest)
    tl.store(summaries, largest, mask)
    tl.store(summaries + 1, tl.sum(tl.exp(tiles - shift[:, None]), 1), mask)
