"""Reads a response of SGLang's `/generate`, in which a token is `[logprob, id, text]`."""

from typing import Any

from twinspec.teacher_cache._fields import (
    STREAMED,
    Position,
    expect,
    failed_request,
    logprob,
    optional,
    token_id,
)


def sequence(response: dict[str, Any], require_prompt: bool, temperature: float) -> list[Position]:
    meta = expect(response["meta_info"], dict, "meta_info")
    reason = meta.get("finish_reason", "")
    if reason is None:
        raise ValueError(STREAMED)
    if isinstance(reason, dict) and reason.get("type") == "abort":
        raise failed_request(reason.get("message") or "aborted")
    prompt, answer = _positions(meta, "input"), _positions(meta, "output")
    if temperature != 1:  # SGLang scores a prompt at 1, whatever it samples at
        prompt = [(token, {}) for token, _ in prompt]
    if not any(candidates for _, candidates in prompt + answer):
        raise ValueError(
            "there are no log-probabilities; request return_logprob and top_logprobs_num"
            if temperature == 1
            else f"only an answer can be at temperature {temperature:g}, and none has top_logprobs"
        )
    if (count := optional(meta, "completion_tokens", int)) not in (None, len(answer)):
        raise ValueError(f"there are {len(answer)} output_token_logprobs for {count} tokens")
    return _whole_prompt(response, prompt, require_prompt) + answer


def _whole_prompt(
    response: dict[str, Any], scored: list[Position], require_prompt: bool
) -> list[Position]:
    """A response lists the prompt from the request's `logprob_start_len` on."""
    length = optional(response["meta_info"], "prompt_tokens", int) or len(scored)
    given = optional(response, "prompt_token_ids", list) or optional(response, "input_ids", list)
    if given:
        tokens = list(map(token_id, given))
        start = len(tokens) - len(scored)
        if len(tokens) < length or tokens[start:] != [token for token, _ in scored]:
            raise ValueError("the prompt's ids and input_token_logprobs list different tokens")
        return [(token, {}) for token in tokens[:start]] + scored
    if scored and len(scored) >= length:
        return scored
    if require_prompt:
        raise ValueError(
            f"the response lists {len(scored)} of the prompt's tokens, so a student would not see "
            "what the teacher saw; request logprob_start_len=0, or pass require_prompt=False"
        )
    return scored if any(candidates for _, candidates in scored) else []


def _positions(meta: dict[str, Any], part: str) -> list[Position]:
    tokens = optional(meta, f"{part}_token_logprobs", list) or []
    rows = optional(meta, f"{part}_top_logprobs", list) or [None] * len(tokens)
    if len(rows) != len(tokens):
        raise ValueError(f"there are {len(rows)} {part}_top_logprobs for {len(tokens)} tokens")
    positions = []
    for own, row in zip(tokens, rows, strict=True):
        entries = [
            _entry(x) for x in [own, *expect(row or [], list, f"a row of {part}_top_logprobs")]
        ]
        known = [(token, value) for token, value in entries if value is not None]
        positions.append((entries[0][0], dict(known[::-1]) if row else {}))
    return positions


def _entry(entry: Any) -> tuple[int, float | None]:
    if not isinstance(entry, list) or len(entry) < 2:
        raise ValueError(f"{entry!r:.60} is not a list of a log-probability, an id and a text")
    return token_id(entry[1]), None if entry[0] is None else logprob(entry[0])
