"""The planted faults: one edit each to a kernel's source. The held-out ones were written last."""

from experiments._editing import Fault


def _of(subject: str, *edits: tuple[str, str, str, str], held_out: bool = False) -> list[Fault]:
    return [Fault(subject, *edit, held_out) for edit in edits]


_RMS, _RMS_BACK = "_rms_norm_forward_kernel", "_rms_norm_backward_kernel"
_NORM, _NORM_BACK = "_layer_norm_forward_kernel", "_layer_norm_backward_kernel"
_GLU, _GLU_BACK = "_swiglu_forward_kernel", "_swiglu_backward_kernel"
_ROPE, _LOSS = "_triton_rope", "liger_cross_entropy_kernel"

FAULTS = [
    *_of(
        "Liger RMSNorm",
        ("mask one too long", _RMS, "col_offsets < n_cols", "col_offsets <= n_cols"),
        ("mean over the block", _RMS, "axis=0) / n_cols", "axis=0) / BLOCK_SIZE"),
        ("epsilon outside the root", _RMS, "rsqrt(mean_square + eps)", "rsqrt(mean_square) + eps"),
        (
            "last row skipped",
            _RMS_BACK,
            "range(row_start, row_end)",
            "range(row_start, row_end - 1)",
        ),
        (
            "a term scaled by 1e-4",
            _RMS_BACK,
            "dX_row = rstd_row * m",
            "dX_row = rstd_row * m * 1.0001",
        ),
    ),
    *_of(
        "Liger LayerNorm",
        ("padding in the variance", _NORM, "tl.where(mask, X_centered, 0.0)", "X_centered"),
        ("row stride one short", _NORM, "row_idx * X_row_stride", "row_idx * (X_row_stride - 1)"),
        (
            "last column unwritten",
            _NORM,
            "mask = col_offsets < n_cols",
            "mask = col_offsets < n_cols - 1",
        ),
        (
            "mean of one less",
            _NORM_BACK,
            "tl.sum(wdy, axis=0) / n_cols",
            "tl.sum(wdy, axis=0) / (n_cols - 1)",
        ),
        ("sum overwritten", _NORM_BACK, "dW_row += dw", "dW_row = dw"),
    ),
    *_of(
        "Liger RoPE",
        ("sine's sign", _ROPE, "q_tile_2 * cos_row + q_tile_1", "q_tile_2 * cos_row - q_tile_1"),
        ("position off by one", _ROPE, "= pid % sl", "= (pid + 1) % sl"),
        ("last head skipped", _ROPE, "[:, None] < n_qh)", "[:, None] < n_qh - 1)"),
    ),
    *_of(
        "Liger SwiGLU",
        ("unmasked store", _GLU, "c_row, mask=mask)", "c_row)"),
        ("grid one short", "swiglu_forward", "[(n_rows,)]", "[(n_rows - 1,)]"),
        ("gradient scaled by 1e-4", _GLU_BACK, "dc_row * silu_a", "dc_row * silu_a * 1.0001"),
        (
            "upstream row not advanced",
            _GLU_BACK,
            "dc_ptr += program_id * stride",
            "dc_ptr += 0 * stride",
        ),
    ),
    *_of(
        "Liger cross-entropy",
        ("padding of zeros", _LOSS, 'other=float("-inf")', "other=0.0"),
        (
            "target left in the sum",
            _LOSS,
            "X_offsets != y, exp_block",
            "X_offsets != y + 1, exp_block",
        ),
        (
            "mean of one more",
            _LOSS,
            "X_block = X_block / n_non_ignore",
            "X_block = X_block / (n_non_ignore + 1)",
        ),
    ),
    *_of(
        "flash attention",
        ("sum not rescaled", "attend", "acc * shrink[:, None] +", "acc +"),
        (
            "mask shifted by one",
            "attend",
            "<= rows[:, None], scores",
            "<= rows[:, None] + 1, scores",
        ),
        ("scale off by 1e-4", "attend", "(scale * 1.44269504)", "(scale * 1.4428)"),
        (
            "partial block dropped",
            "FlashAttention",
            "grid = (triton.cdiv(n, BLOCK)",
            "grid = (n // BLOCK",
        ),
        (
            "unmasked keys",
            "attend",
            "K + at_columns, mask=columns[:, None] < n, other=0.0",
            "K + at_columns",
        ),
        (
            "diagonal block skipped",
            "attend_backward",
            "range(tl.program_id(0) * B,",
            "range(tl.program_id(0) * B + B,",
        ),
        ("key gradient unscaled", "attend_backward", "dk * scale", "dk"),
    ),
    *_of(
        "Pallas RMSNorm",
        ("mean of one more", "rms_norm_forward_kernel", "var /= n_col", "var /= n_col + 1"),
        (
            "tail masked",
            "rms_norm_forward_kernel",
            "mask = col_idx < n_col",
            "mask = col_idx < n_col - 1",
        ),
        (
            "a term scaled by 1e-4",
            "rms_norm_backward_kernel_dx",
            "c1.sum() / n_col",
            "c1.sum() / n_col * 1.0001",
        ),
    ),
    *_of(
        "Liger RMSNorm",
        ("weights shifted", _RMS, "W_ptr + col_offsets,", "W_ptr + (col_offsets + 1) % n_cols,"),
        ("saved root at one place", _RMS_BACK, "RSTD_ptr + row_idx * RSTD_row_stride", "RSTD_ptr"),
        held_out=True,
    ),
    *_of(
        "Liger LayerNorm",
        ("bias scaled by 1e-4", _NORM, "* W_f32 + B_f32", "* W_f32 + B_f32 * 1.0001"),
        (
            "first row skipped",
            _NORM_BACK,
            "range(row_start, row_end)",
            "range(row_start + 1, row_end)",
        ),
        held_out=True,
    ),
    *_of(
        "Liger RoPE",
        (
            "second half one early",
            _ROPE,
            "first_half_k_offsets + (rd // 2)",
            "first_half_k_offsets + (rd // 2 - 1)",
        ),
        held_out=True,
    ),
    *_of(
        "Liger SwiGLU",
        ("tail unwritten", _GLU, "col_offsets < n_cols", "col_offsets < n_cols // 16 * 16"),
        ("derivative lacks a term", _GLU_BACK, "(1 - sig_a) + sig_a)", "(1 - sig_a))"),
        held_out=True,
    ),
    *_of(
        "flash attention",
        ("total not rescaled", "attend", "total * shrink +", "total +"),
        (
            "head stride one short",
            "attend_backward",
            "tl.program_id(1) * n",
            "tl.program_id(1) * (n - 1)",
        ),
        ("diagonal masked", "attend_backward", "<= rows[:, None], p", "< rows[:, None], p"),
        held_out=True,
    ),
    *_of(
        "Pallas LayerNorm",
        ("variance of one less", "layer_norm_forward_kernel", "var /= n_col", "var /= n_col - 1"),
        ("last row masked", "layer_norm_backward_kernel_dw_db", "row_idx < m", "row_idx < m - 1"),
        held_out=True,
    ),
]
