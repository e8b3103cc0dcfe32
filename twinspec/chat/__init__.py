"""Reads conversations and texts into tokens, and marks those that a loss counts. It has no framework."""

from twinspec.chat._conversations import (
    RECORD_KEYS,
    Conversation,
    Message,
    checked_text,
    normalize_keys,
    parse_conversation,
)
from twinspec.chat._files import read_records
from twinspec.chat._padding import SpecialIds
from twinspec.chat._sequences import LOSS_MASKS, SequenceReader, TokenSequence, is_record
from twinspec.chat._template import ChatTemplate, check_length

__all__ = [
    "LOSS_MASKS",
    "RECORD_KEYS",
    "ChatTemplate",
    "Conversation",
    "Message",
    "SequenceReader",
    "SpecialIds",
    "TokenSequence",
    "check_length",
    "checked_text",
    "is_record",
    "normalize_keys",
    "parse_conversation",
    "read_records",
]
