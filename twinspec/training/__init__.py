"""The order of a loader's batches, and the encoding behind their fingerprint."""

from twinspec.training._examples import Ticket, make_batch, stack_examples
from twinspec.training._fingerprint import RawArray, digest
from twinspec.training._order import BatchOrder

__all__ = ["BatchOrder", "RawArray", "Ticket", "digest", "make_batch", "stack_examples"]
