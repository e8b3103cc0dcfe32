"""Bugs from public reports, written afresh at a small size, under the harness and under allclose."""
