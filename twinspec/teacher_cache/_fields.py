"""Parses and validates single fields of a server's response."""

from typing import Any, TypeVar

from twinspec.distill import MASS_TOLERANCE

Position = tuple[int, dict[int, float]]  # the token, and the log-probability of each candidate
ValueT = TypeVar("ValueT")

STREAMED = "this is one piece of a streamed response; request stream=false"


def failed_request(error: object) -> ValueError:
    return ValueError(f"the request failed ({str(error)[:200]}); remove the line or ask again")


def is_token_text(token: Any) -> bool:
    return isinstance(token, str) and not (token.startswith("token_id:") and token[9:].isdecimal())


def token_id(token: Any) -> int:
    """Parses an integer, or a string in vLLM's form "token_id:12"."""
    if isinstance(token, str) and not is_token_text(token):
        token = int(token[9:])
    if type(token) is not int or not 0 <= token < 2**31:
        advice = (
            "request return_tokens_as_token_ids, or pass the teacher's tokenizer"
            if isinstance(token, str)
            else "expected an integer"
        )
        raise ValueError(f"{token!r:.60} is not a token id; {advice}")
    return token


def logprob(value: Any) -> float:
    number: Any = value.get("logprob") if isinstance(value, dict) else value
    if type(number) not in (int, float) or not number <= MASS_TOLERANCE:
        raise ValueError(f"{number!r:.60} is not a log-probability: a number of 0 or less")
    return float(max(number, -1e30))  # within float32's range, and still a probability of 0


def optional(parent: dict[str, Any], key: str, kind: type[ValueT]) -> ValueT | None:
    return None if parent.get(key) is None else expect(parent[key], kind, key)


def expect(value: Any, kind: type[ValueT], name: str) -> ValueT:
    if not isinstance(value, kind):
        found = "missing" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{name} is {found}; a response has a {kind.__name__} there")
    return value
