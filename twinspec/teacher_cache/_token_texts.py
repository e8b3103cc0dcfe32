"""Finds the id of a token that a server gives as text or as bytes."""

import codecs
import re
from collections import defaultdict
from typing import Any

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(x): x for x in _VISIBLE} | {chr(256 + i): x for i, x in enumerate(_INVISIBLE)}


class TokenTexts:
    """Identifies each token by the bytes that it adds in the middle of a text."""

    def __init__(self, tokenizer: Any) -> None:
        if not all(hasattr(tokenizer, name) for name in ("get_vocab", "batch_decode")):
            raise TypeError(
                f"tokenizer is a {type(tokenizer).__name__}; load one with transformers' AutoTokenizer"
            )
        self._tokenizer = tokenizer
        pieces: dict[str, int] = tokenizer.get_vocab()
        # Each token is decoded after a word, since SentencePiece drops a text's leading space.
        word = min(
            (x for piece, x in pieces.items() if piece.isascii() and piece.isalpha()), default=0
        )
        prefix, *decoded = self._decode([[word], *([word, token] for token in pieces.values())])
        self._word, self._prefix = word, prefix
        self._ids: dict[bytes, list[int]] = defaultdict(list)
        single_bytes = {}
        for (piece, token), text in zip(pieces.items(), decoded, strict=True):
            if byte := _BYTE_PIECE.fullmatch(piece):
                single_bytes[bytes.fromhex(byte[1])] = [token]
            elif _REPLACEMENT in text and all(character in _BYTE_OF for character in piece):
                self._ids[bytes(map(_BYTE_OF.__getitem__, piece))].append(token)
            else:
                self._ids[text.removeprefix(prefix).encode()].append(token)
        # A tokenizer falls back on a single byte only where it has no piece for it.
        self._ids = single_bytes | self._ids

    def find(self, text: str, raw: list[Any] | None) -> int | None:
        """Returns the token's id, or None if several tokens match.

        Raises:
            ValueError: If the tokenizer has no such token.
        """
        try:
            if raw:
                key = bytes(raw)
            elif text.startswith("bytes:") and "\\x" in text:
                key = codecs.decode(text[6:], "unicode_escape").encode("latin-1")
            else:
                key = text.encode()
        except (TypeError, ValueError) as error:
            raise ValueError(f"the token {text!r:.60} has invalid bytes: {error}") from None
        if not key or _REPLACEMENT.encode() in key:
            return None
        if key not in self._ids:
            raise ValueError(f"the tokenizer has no token {text!r:.60}; pass the teacher's own")
        return self._ids[key][0] if len(self._ids[key]) == 1 else None

    def check_spaces(self, tokens: list[int], answer: str, *, is_whole: bool) -> None:
        """Raises if the tokens have lost their leading spaces.

        A server that decodes each token alone gives "the" for " the", which is also a token. The answer
        may be only part of the tokens' text. If it `is_whole`, it includes its first space.
        """
        (joined,) = self._decode([[self._word, *tokens]], skip_special_tokens=True)
        joined, words = joined.removeprefix(self._prefix), answer.split()
        contains_answer = bool(words) and "".join(words) in "".join(joined.split())
        lost_first_space = is_whole and answer.startswith(" ") and not joined[:1].isspace()
        if contains_answer and (
            lost_first_space or " ".join(words) not in " ".join(joined.split())
        ):
            raise ValueError(
                "the tokens' texts have other spaces than the answer, so their ids cannot be told; "
                "request the tokens as ids"
            )

    def _decode(self, sequences: list[list[int]], **options: bool) -> list[str]:
        texts = self._tokenizer.batch_decode(
            sequences, clean_up_tokenization_spaces=False, **options
        )
        return list(texts)
