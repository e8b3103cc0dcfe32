"""Fills a teacher cache from JSON Lines of vLLM's completion and chat responses."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from twinspec.distill import EMPTY_SLOT, MASS_TOLERANCE, TeacherTopK
from twinspec.files import blame_line, read_json_lines
from twinspec.teacher_cache._manifest import TeacherInfo
from twinspec.teacher_cache._reader import TeacherCache
from twinspec.teacher_cache._writer import TeacherCacheWriter

Position = tuple[int, dict[int, float]]  # the token, and the log-probability of each candidate
ValueT = TypeVar("ValueT")


def cache_jsonl(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    vocab_size: int,
    k: int = 20,
    model: str | None = None,
    temperature: float = 1.0,
    require_prompt: bool = True,
) -> TeacherCache:
    """Store each choice of each response as one sequence. Running it again resumes.

    Args:
        path: One response of vLLM's server on each line, bare or as its batch runner wraps it.
            Request them with `return_token_ids`, `return_tokens_as_token_ids` and, for chat,
            `top_logprobs`.
        folder: The cache to write.
        vocab_size: Rows of the teacher's output head.
        k: The likeliest `k` candidates at each position are kept; the rest join the tail.
        model: The teacher's name. By default the responses' own, which must then all be the same.
        temperature: Recorded in the manifest; the numbers are stored as they come. vLLM gives them
            at temperature 1 whatever a request samples at, unless it was started with
            `--logprobs-mode processed_logprobs`.
        require_prompt: With False, a response without its prompt's ids is stored as the answer alone.

    Raises:
        ValueError: Naming the line at fault. The lines before it stay stored.
    """
    info = TeacherInfo(
        model=model or "", vocab_size=vocab_size, k=min(k, vocab_size), temperature=temperature
    )
    with ExitStack() as stack:
        writer = None
        for number, record in read_json_lines(path):
            with blame_line(path, number):
                response = _unwrap(record)
                sequences = [
                    _to_arrays(positions, info)
                    for positions in _sequences(response, require_prompt)
                ]
                name = model or _optional(response, "model", str) or "unknown"
                if writer is not None and name != writer.info.model:
                    raise ValueError(
                        f"model is {name!r}, but earlier lines have {writer.info.model!r}; "
                        "pass model= if they are one teacher"
                    )
            if writer is None:
                writer = stack.enter_context(TeacherCacheWriter(folder, replace(info, model=name)))
            with blame_line(path, number):
                for tokens, teacher in sequences:
                    writer.append(tokens, teacher)
        if writer is None:
            raise ValueError(f"{path} holds no responses")
    return TeacherCache(folder)


def _unwrap(record: dict[str, Any]) -> dict[str, Any]:
    if error := record.get("error") or (record.get("object") == "error" and record.get("message")):
        raise ValueError(f"the request failed ({str(error)[:200]}); remove the line or ask again")
    if record.get("object") == "chat.completion.chunk":
        raise ValueError("this is one piece of a streamed response; request stream=false")
    inner = _optional(record, "response", dict) or _optional(record, "body", dict)
    return record if inner is None else _unwrap(inner)


def _sequences(response: dict[str, Any], require_prompt: bool) -> Iterator[list[Position]]:
    choices = _expect(response.get("choices"), list, "choices")
    if not choices:
        raise ValueError("choices is empty")
    for choice in choices:
        generated = _generated(_expect(choice, dict, "a choice"))
        # With `echo`, the list starts at the prompt's first token, which has no distribution.
        echoed = ((choice.get("logprobs") or {}).get("top_logprobs") or [{}])[0] is None
        prompt = [] if echoed else _prompt(choice, response)
        prompt, generated = _computed(prompt), _computed(generated) if echoed else generated
        if not any(candidates for _, candidates in prompt + generated):
            raise ValueError(
                "a choice has no log-probabilities; request logprobs or prompt_logprobs"
            )
        if require_prompt and not (prompt or echoed):
            raise ValueError(
                "there are no prompt_token_ids, so a student would not see what the teacher saw; "
                "request return_token_ids, or pass require_prompt=False"
            )
        listed = _optional(choice, "token_ids", list)
        if listed and not echoed and listed != [token for token, _ in generated]:
            raise ValueError("token_ids and logprobs list different tokens")
        yield prompt + generated


def _computed(positions: list[Position]) -> list[Position]:
    """A real row holds the prompt's own token. A server fills rows from its prefix cache with zeros."""
    return [(token, row if token in row and row != {0: 0.0} else {}) for token, row in positions]


def _prompt(choice: dict[str, Any], response: dict[str, Any]) -> list[Position]:
    # A completion has these in each choice, a chat completion once for all.
    tokens, rows = (
        _optional(choice, key, list) or _optional(response, key, list) or []
        for key in ("prompt_token_ids", "prompt_logprobs")
    )
    if rows and len(rows) != len(tokens):
        raise ValueError(
            f"there are {len(rows)} prompt_logprobs for {len(tokens)} prompt_token_ids; "
            "request return_token_ids"
        )
    return _pair(tokens, rows or [None] * len(tokens))


def _generated(choice: dict[str, Any]) -> list[Position]:
    logprobs = _optional(choice, "logprobs", dict)
    if not logprobs:
        return [(_token_id(token), {}) for token in _optional(choice, "token_ids", list) or []]
    if "content" in logprobs:
        entries = _optional(logprobs, "content", list) or []
        positions = [_chat_position(entry) for entry in entries]
        if entries and not any(entry.get("top_logprobs") for entry in entries):
            raise ValueError(
                "a choice has the log-probabilities of its own tokens alone; request top_logprobs"
            )
        return positions
    tokens = _expect(logprobs.get("tokens"), list, "logprobs.tokens")
    rows = _expect(logprobs.get("top_logprobs"), list, "logprobs.top_logprobs")
    if len(rows) != len(tokens):
        raise ValueError(f"there are {len(rows)} top_logprobs for {len(tokens)} tokens")
    return _pair(tokens, rows, bare_keys=False)


def _pair(tokens: list[Any], rows: list[Any], *, bare_keys: bool = True) -> list[Position]:
    """Join tokens with rows of `{token: logprob}` or `{token: {"logprob": ...}}`.

    Only in `prompt_logprobs` is a key such as "12" an id. Elsewhere it is the text "12".
    """

    def candidates(row: Any) -> dict[int, float]:
        items = {} if row is None else _expect(row, dict, "a position's log-probabilities")
        return {
            _token_id(int(key) if bare_keys and key.isdecimal() else key): _logprob(value)
            for key, value in items.items()
        }

    return [(_token_id(token), candidates(row)) for token, row in zip(tokens, rows, strict=True)]


def _chat_position(entry: Any) -> Position:
    others = _optional(_expect(entry, dict, "an entry of logprobs.content"), "top_logprobs", list)
    candidates: dict[int, float] = {}
    for candidate in [entry, *(others or [])]:
        token = _expect(candidate, dict, "an entry of top_logprobs").get("token")
        candidates.setdefault(_token_id(token), _logprob(candidate))
    return _token_id(entry.get("token")), candidates


def _token_id(token: Any) -> int:
    if isinstance(token, str) and token.startswith("token_id:") and token[9:].isdecimal():
        token = int(token[9:])
    if type(token) is not int or not 0 <= token < 2**31:
        advice = (
            "request return_tokens_as_token_ids"
            if isinstance(token, str)
            else "expected an integer"
        )
        raise ValueError(f"{token!r:.60} is not a token id; {advice}")
    return token


def _logprob(value: Any) -> float:
    number: Any = value.get("logprob") if isinstance(value, dict) else value
    if type(number) not in (int, float) or not number <= MASS_TOLERANCE:
        raise ValueError(f"{number!r:.60} is not a log-probability: a number of 0 or less")
    return float(max(number, -1e30))  # within float32's range, and a mass of 0 all the same


def _to_arrays(positions: list[Position], info: TeacherInfo) -> tuple[list[int], TeacherTopK[Any]]:
    ids = np.full((len(positions), info.k), EMPTY_SLOT)
    logp = np.full(ids.shape, -math.inf)
    for row, (_, candidates) in enumerate(positions):
        # Sorted by value and id alone, so the order of the file's keys cannot matter.
        kept = sorted(candidates, key=lambda token: (-candidates[token], token))[: info.k]
        ids[row, : len(kept)] = kept
        logp[row, : len(kept)] = [candidates[token] for token in kept]
    tail_mass = (1 - np.exp(logp).sum(-1)).clip(min=0)
    return [token for token, _ in positions], TeacherTopK(ids, logp, tail_mass)


def _optional(parent: dict[str, Any], key: str, kind: type[ValueT]) -> ValueT | None:
    return None if parent.get(key) is None else _expect(parent[key], kind, key)


def _expect(value: Any, kind: type[ValueT], name: str) -> ValueT:
    if not isinstance(value, kind):
        found = "missing" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{name} is {found}; vLLM's responses have a {kind.__name__} there")
    return value
