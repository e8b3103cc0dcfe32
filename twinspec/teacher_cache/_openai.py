"""Reads OpenAI-style completions and chat completions, with the fields that vLLM adds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from twinspec.teacher_cache._fields import (
    STREAMED,
    Position,
    expect,
    is_token_text,
    logprob,
    optional,
    token_id,
)
from twinspec.teacher_cache._token_texts import TokenTexts


class _Token(NamedTuple):
    """A token as the response gives it: an id or a text, and in a chat perhaps its bytes."""

    name: Any
    raw: list[Any] | None = None


_Row = tuple[_Token, list[tuple[_Token, float]]]


def sequences(
    response: dict[str, Any], require_prompt: bool, texts: TokenTexts | None, temperature: float
) -> Iterator[list[Position]]:
    """Yields one sequence for each choice."""
    choices = expect(response.get("choices"), list, "choices")
    if not choices:
        raise ValueError("choices is empty")
    for choice in choices:
        rows = _generated(expect(choice, dict, "a choice"))
        if response.get("object") == "text_completion" and choice.get("finish_reason", "") is None:
            raise ValueError(STREAMED)
        # With `echo`, the list starts at the prompt's first token, which has no distribution.
        echoed = ((choice.get("logprobs") or {}).get("top_logprobs") or [{}])[0] is None
        listed = None if echoed else optional(choice, "token_ids", list)
        generated = _with_ids(rows, listed, texts)
        prompt = [] if echoed else _prompt(choice, response)
        prompt = _without_placeholder_rows(prompt)
        if echoed:
            generated = _without_placeholder_rows(generated)
        if temperature != 1:  # a prompt is scored at 1, whatever the server samples at
            length = _echoed_length(choice, response) if echoed else 0
            prompt = [(token, {}) for token, _ in prompt]
            generated[:length] = [(token, {}) for token, _ in generated[:length]]
        if not any(candidates for _, candidates in prompt + generated):
            raise ValueError(
                "a choice has no log-probabilities; request logprobs or prompt_logprobs"
                if temperature == 1
                else f"only an answer can be at temperature {temperature:g}, and none has logprobs"
            )
        if require_prompt and not (prompt or echoed):
            raise ValueError(
                "there are no prompt_token_ids, so a student would not see what the teacher saw; "
                "request return_token_ids, add them to the response, or pass require_prompt=False"
            )
        if prompt and len(choices) == 1:
            _check_usage(optional(response, "usage", dict) or {}, len(prompt), len(generated))
        tokens = [token for token, _ in generated]
        if listed and listed != tokens:
            raise ValueError("token_ids and logprobs list different tokens")
        answer = choice.get("text") or (optional(choice, "message", dict) or {}).get("content")
        if texts and isinstance(answer, str) and any(is_token_text(own.name) for own, _ in rows):
            texts.check_spaces(tokens, answer, is_whole="text" in choice)
        yield prompt + generated


def _echoed_length(choice: dict[str, Any], response: dict[str, Any]) -> int:
    counted = optional(optional(response, "usage", dict) or {}, "prompt_tokens", int)
    if length := len(optional(choice, "prompt_token_ids", list) or []) or counted:
        return int(length)
    raise ValueError(
        "the echoed prompt is at temperature 1, and neither prompt_token_ids nor usage says where it ends"
    )


def _check_usage(usage: dict[str, Any], prompt: int, generated: int) -> None:
    """The server's own counts tell whether the teacher saw tokens that the response leaves out."""
    if (counted := optional(usage, "prompt_tokens", int)) not in (None, prompt):
        raise ValueError(
            f"there are {prompt} prompt_token_ids, but the server counted {counted}; "
            "is the chat template missing?"
        )
    details = optional(usage, "completion_tokens_details", dict) or {}
    reasoning = optional(details, "reasoning_tokens", int) or 0
    if generated and 0 < reasoning <= (optional(usage, "completion_tokens", int) or 0) - generated:
        raise ValueError(
            f"the teacher reasoned for {reasoning} tokens that the response does not list, so a "
            "student would not see what it saw; turn reasoning off"
        )


def _with_ids(
    rows: list[_Row], listed: list[Any] | None, texts: TokenTexts | None
) -> list[Position]:
    """Resolves tokens to ids. A candidate whose text matches several tokens is left in the tail."""

    def find(token: _Token) -> int | None:
        return texts.find(*token) if texts and is_token_text(token.name) else token_id(token.name)

    positions = []
    for index, (own, others) in enumerate(rows):
        if (token := find(own)) is None:
            if not listed or len(listed) != len(rows):
                raise ValueError(
                    f"the answer's token {index}, {own.name!r:.60}, could be any of several; "
                    "request return_token_ids, or remove the line"
                )
            token = token_id(listed[index])
        candidates: dict[int, float] = {}
        for other, value in others:
            if (found := token if other is own else find(other)) is not None:
                candidates.setdefault(found, value)
        positions.append((token, candidates))
    return positions


def _without_placeholder_rows(positions: list[Position]) -> list[Position]:
    """Empties the rows that a prefix cache filled with zeros. A real row holds the prompt's token."""
    return [(token, row if token in row and row != {0: 0.0} else {}) for token, row in positions]


def _prompt(choice: dict[str, Any], response: dict[str, Any]) -> list[Position]:
    # A completion has these in each choice, a chat completion once for all.
    tokens, rows = (
        optional(choice, key, list) or optional(response, key, list) or []
        for key in ("prompt_token_ids", "prompt_logprobs")
    )
    if rows and len(rows) != len(tokens):
        raise ValueError(
            f"there are {len(rows)} prompt_logprobs for {len(tokens)} prompt_token_ids; "
            "request return_token_ids"
        )
    # Only here is a key such as "12" an id. Elsewhere it is the text "12".
    return [
        (token_id(token), {token_id(int(k) if k.isdecimal() else k): x for k, x in _items(row)})
        for token, row in zip(tokens, rows or [None] * len(tokens), strict=True)
    ]


def _generated(choice: dict[str, Any]) -> list[_Row]:
    logprobs = optional(choice, "logprobs", dict)
    if not logprobs:
        return [(_Token(token), []) for token in optional(choice, "token_ids", list) or []]
    if "content" in logprobs:
        entries = optional(logprobs, "content", list) or []
        found = [_chat_row(entry) for entry in entries]
        if entries and not any(entry.get("top_logprobs") for entry in entries):
            raise ValueError(
                "a choice has the log-probabilities of its own tokens alone; request top_logprobs"
            )
        return found
    tokens = expect(logprobs.get("tokens"), list, "logprobs.tokens")
    rows = expect(logprobs.get("top_logprobs"), list, "logprobs.top_logprobs")
    if len(rows) != len(tokens):
        raise ValueError(f"there are {len(rows)} top_logprobs for {len(tokens)} tokens")
    values = optional(logprobs, "token_logprobs", list) or []
    found = []
    for index, (token, row) in enumerate(zip(tokens, rows, strict=True)):
        own, others = _Token(token), [(_Token(key), value) for key, value in _items(row)]
        # Some servers leave the token itself out of its row. A row of zeros was never computed.
        if index < len(values) and values[index] is not None and any(x for _, x in others):
            others.append((own, logprob(values[index])))
        found.append((own, others))
    return found


def _items(row: Any) -> list[tuple[str, float]]:
    """Parses `{token: logprob}` or `{token: {"logprob": ...}}`."""
    items = {} if row is None else expect(row, dict, "a position's log-probabilities")
    return [(key, logprob(value)) for key, value in items.items()]


def _chat_row(entry: Any) -> _Row:
    others = optional(expect(entry, dict, "an entry of logprobs.content"), "top_logprobs", list)
    entries = [expect(one, dict, "an entry of top_logprobs") for one in [entry, *(others or [])]]
    found = [(_Token(x.get("token"), optional(x, "bytes", list)), logprob(x)) for x in entries]
    return found[0][0], found
