"""Parses one record of a conversation, in any of the common formats."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

MAX_MESSAGES = 4096
RECORD_KEYS = (
    *("messages", "conversations", "prompt", "completion", "instruction", "input", "output"),
    *("history", "system", "image", "images", "tools", "chat_template_kwargs"),
)
_IMAGE_PLACEHOLDER = "<image>"
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in the name
_ANSWER_KEYS = ("completion", "output", "response", "answer", "chosen", "target")


class Message(NamedTuple):
    """One turn. Each part is a text or an image's path, and `is_label` marks a turn to train on."""

    role: str
    parts: list[Any]
    is_label: bool = False
    reasoning: Mapping[str, str] = {}

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Path]:
        return [part for part in self.parts if isinstance(part, Path)]


class Conversation(NamedTuple):
    """The messages, and the record's own arguments for the chat template, such as `tools`."""

    messages: list[Message]
    options: dict[str, Any]


def parse_conversation(
    record: Mapping[str, Any], folder: Path, *, allow_prompt: bool = False
) -> Conversation:
    """Returns messages that end with an answer, or with `allow_prompt`, that may wait for one.

    The keys of `record` are normalized already. Image paths are relative to `folder`.
    """
    options = _decoded(record, "chat_template_kwargs", dict) or {}
    if tools := _decoded(record, "tools", list):
        options["tools"] = tools
    return Conversation(_messages(record, folder, allow_prompt), options)


def _decoded(record: Mapping[str, Any], key: str, kind: type) -> Any:
    """Tables hold such a value as JSON text, or else give it a null for every key of another row."""
    value = record.get(key) or None
    try:
        value = json.loads(
            value if isinstance(value, str) else json.dumps(value),
            object_hook=lambda x: {name: item for name, item in x.items() if item is not None},
        )
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"{key} is not valid JSON") from None
    if not isinstance(value, kind | None):
        raise ValueError(f"{key} is {value!r:.40}; it must be a {kind.__name__}")
    return value


def normalize_keys(record: Any) -> dict[str, Any]:
    """Strips and lowercases the keys. A null counts as absent, since table exports write it so."""
    if not isinstance(record, Mapping):
        raise ValueError(f"expected a JSON object, but found a {type(record).__name__}")
    normalized: dict[str, Any] = {}
    for key, value in record.items():
        name = key.strip().lower()
        if normalized.get(name) is None:
            normalized[name] = value
        elif value is not None and value != normalized[name]:
            raise ValueError(f"the key {name!r:.40} is given twice, in two spellings")
    return normalized


def _messages(record: Mapping[str, Any], folder: Path, allow_prompt: bool) -> list[Message]:
    context, turns = _turns(record)
    if (count := len(context) + len(turns)) > MAX_MESSAGES:
        raise ValueError(f"it has {count} messages, and the limit is {MAX_MESSAGES}")
    listed = record.get("images") or record.get("image") or []
    images = [
        _image_path(name, folder) for name in (listed if isinstance(listed, list) else [listed])
    ]
    if not (context or turns):
        raise ValueError("it has no messages")
    messages = [_message(turn, folder, has_images=bool(images)) for turn in (*context, *turns)]
    messages = _with_images(messages, images)
    unlabelled = max(len(context), 1)
    messages[:unlabelled] = [message._replace(is_label=False) for message in messages[:unlabelled]]
    if messages[-1].role != "assistant":
        _refuse_unread_answer(record, turns)
    if allow_prompt and messages[-1].role != "assistant":
        return _with_system(record.get("system"), [x._replace(is_label=False) for x in messages])
    while messages and messages[-1].role != "assistant":
        messages.pop()
    if not (messages and any(isinstance(x, str) and x.strip() for x in messages[-1].parts)):
        raise ValueError(
            "it has no answer: the completion or the last assistant message is empty or missing"
        )
    if len(messages) == 1:
        raise ValueError("it has an answer but no prompt")
    if not any(message.is_label for message in messages):
        raise ValueError(
            "it has no answer: every assistant message is in the prompt or has weight 0"
        )
    if not all(message.parts for message in messages if message.role == "assistant"):
        raise ValueError("one of the assistant's messages is empty")
    return _with_system(record.get("system"), messages)


def _refuse_unread_answer(record: Mapping[str, Any], turns: list[Any]) -> None:
    for key in _ANSWER_KEYS:
        if record.get(key) and record[key] is not turns:
            raise ValueError(
                f"its last turn has no answer, and the key {key!r} would not be read; make that the "
                "assistant's message, or remove it"
            )


def _turns(record: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """Returns the turns that are only context, and those in which the assistant's are labels."""

    def as_turns(role: str, value: Any) -> list[Any]:
        if value is None:
            return []
        return value if isinstance(value, list) else [{"role": role, "content": value}]

    for key in ("messages", "conversations"):
        if record.get(key) is not None:
            if not (isinstance(record[key], list) and record[key]):
                raise ValueError(f"{key} must be a list of objects with a role and a content")
            return [], record[key]
    if record.get("prompt") is not None:
        return as_turns("user", record["prompt"]), as_turns("assistant", record.get("completion"))
    if record.get("instruction") is None:
        raise ValueError(
            "it needs messages, or prompt and completion, or conversations, or instruction and output; "
            f"its keys are {list(record)[:20]}"
        )
    prompt_parts = [
        checked_text(record[key], key)
        for key in ("instruction", "input")
        if record.get(key) is not None
    ]
    history = record.get("history") or []
    if not (
        isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history)
    ):
        raise ValueError("history must be a list of [instruction, output] pairs")
    rounds = [*history, ["\n".join(filter(None, prompt_parts)), record.get("output")]]
    roles = ("user", "assistant")
    turns = [
        {"role": role, "content": text}
        for pair in rounds
        for role, text in zip(roles, pair, strict=True)
    ]
    # Without an output, all is prompt: the history must not pass for the answer.
    return (turns[:-1], []) if record.get("output") is None else ([], turns)


def _message(raw: Any, folder: Path, has_images: bool) -> Message:
    """Parses one turn. A part of None is a placeholder for the record's next listed image."""
    if not isinstance(raw, dict):
        raise ValueError("each message must be an object with a role and a content")
    turn = normalize_keys(raw)
    turn = {new: turn[old] for old, new in _SHAREGPT_KEYS.items() if old in turn} | turn
    role = checked_text(turn.get("role"), "a message's role").strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise ValueError(f"a message has the role {role!r:.40}; it must be one of {_ROLES}")
    if turn.get("tool_calls"):
        raise ValueError(
            "a message has tool_calls, which are not read; write them into its content"
        )
    if "content" not in turn:
        raise ValueError(f"the {role}'s message has no content; its keys are {list(turn)[:20]}")
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise ValueError(f"a message has the weight {weight!r:.40}; it must be 0 or 1")
    content = "" if turn["content"] is None and role == "assistant" else turn["content"]
    parts = [
        part
        for item in (content if isinstance(content, list) else [content])
        for part in _parts(item, role, folder, has_images)
    ]
    reasoning = {key: checked_text(turn[key], key) for key in _REASONING_KEYS if turn.get(key)}
    return Message(role, parts, role == "assistant" and weight != 0, reasoning)


def _parts(item: Any, role: str, folder: Path, has_images: bool) -> list[str | Path | None]:
    kind = item.get("type") if isinstance(item, dict) else "text"
    if kind == "image":
        name = item.get("image") or item.get("path") or item.get("url")
        return [_image_path(name, folder) if name else None]
    if kind != "text":
        raise ValueError(f"a message's part has the type {kind!r:.40}; it must be text or image")
    text = checked_text(item.get("text") if isinstance(item, dict) else item, f"the {role}'s text")
    first, *others = text.split(_IMAGE_PLACEHOLDER) if has_images else [text]
    return [x for x in (first, *(y for other in others for y in (None, other))) if x != ""]


def _with_images(messages: list[Message], images: list[Path]) -> list[Message]:
    placeholders = sum(message.parts.count(None) for message in messages)
    if images and not placeholders:
        first_user = next((message for message in messages if message.role == "user"), messages[0])
        first_user.parts[:0] = images
    elif placeholders != len(images):
        raise ValueError(
            f"the messages have placeholders for {placeholders} images, and images lists {len(images)}"
        )
    remaining = iter(images)
    return [
        m._replace(parts=[next(remaining) if x is None else x for x in m.parts]) for m in messages
    ]


def _with_system(system: Any, messages: list[Message]) -> list[Message]:
    if system is None or not checked_text(system, "system"):
        return messages
    if messages[0].role != "system":
        return [Message("system", [system]), *messages]
    if messages[0].parts != [system]:
        raise ValueError("it has a system message, and another text under the key system")
    return messages


def _image_path(name: Any, folder: Path) -> Path:
    path = folder / checked_text(name, "an image's path")
    if not os.path.isfile(path):  # noqa: PTH113 (unlike Path's, it takes a name of any length)
        raise ValueError(
            f"the image {name!r:.200} is not a file; give its path relative to {folder.resolve()}"
        )
    return path


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r:.40}; it must be a string")
    if _SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a surrogate pair, which is not a valid character")
    return value
