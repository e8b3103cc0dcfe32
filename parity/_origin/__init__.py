"""Finds the source lines at which two sides diverge, by matching their intermediate values."""

from parity._origin.later import later_origins
from parity._origin.locating import OriginContext, locate_origin

__all__ = ["OriginContext", "later_origins", "locate_origin"]
