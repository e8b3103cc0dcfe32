"""The order of a loader's batches, and the encoding behind their fingerprint."""

from twinspec.training._fingerprint import RawArray, digest
from twinspec.training._order import BatchOrder, Ticket, seeded_examples

__all__ = ["BatchOrder", "RawArray", "Ticket", "digest", "seeded_examples"]
