"""Reads conversations for supervised fine-tuning, in the usual forms of record."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from twinspec.files import blame_line, read_json_lines

MAX_MESSAGES = 4096
MAX_ARRAY_BYTES = 1 << 30
_IMAGE_MARK = "<image>"
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class Message(NamedTuple):
    """Each part is a text, or the path of an image. `is_label` says whether it is trained on."""

    role: str
    parts: list[Any]
    is_label: bool = False
    reasoning: str = ""


class Conversation(NamedTuple):
    """It ends with an answer. `memory` is the text to write, if the record gives one."""

    line: int
    messages: list[Message]
    memory: str | None


def read_conversations(path: str | os.PathLike[str]) -> Iterator[Conversation]:
    """From JSON Lines, or one JSON array. Images are relative to the file."""
    with Path(path).open("rb") as file:
        is_array = file.read(4096).decode("utf-8-sig", "replace").lstrip().startswith("[")
    for line, found in _read_array(Path(path)) if is_array else read_json_lines(path):
        with blame_line(path, line):
            record = _with_plain_keys(found)
            memory = None if record.get("memory") is None else _text(record["memory"], "memory")
            messages = _messages(record, Path(path).parent)
        yield Conversation(line, messages, memory)


def _read_array(path: Path) -> Iterator[tuple[int, Any]]:
    """Each item, with the line on which it starts."""
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{path} is past the limit of {MAX_ARRAY_BYTES >> 30} GiB for a JSON array; use JSON Lines"
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        count = len(json.loads(text))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start + 1} is not UTF-8; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: not a valid JSON array ({error.msg})"
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    line, start, end = 1, 0, text.index("[") + 1
    decoder, value = json.JSONDecoder(), re.compile(r"[^\s,]")
    for _ in range(count):
        previous, start = start, next(value.finditer(text, end)).start()
        line += text.count("\n", previous, start)
        item, end = decoder.raw_decode(text, start)
        yield line, item


def _with_plain_keys(record: Any) -> dict[str, Any]:
    """Case and spaces in a key mean nothing. Nor does a null, which tables write for an absent key."""
    if not isinstance(record, dict):
        raise ValueError(f"a {type(record).__name__} stands where an object must")
    plain: dict[str, Any] = {}
    for key, value in record.items():
        name = key.strip().lower()
        if plain.get(name) is None:
            plain[name] = value
        elif value is not None and value != plain[name]:
            raise ValueError(f"the key {name!r:.40} is given twice, in two spellings")
    return plain


def _messages(record: dict[str, Any], folder: Path) -> list[Message]:
    context, turns = _turns(record)
    if (count := len(context) + len(turns)) > MAX_MESSAGES:
        raise ValueError(f"it has {count} messages, and the limit is {MAX_MESSAGES}")
    listed = record.get("images") or record.get("image") or []
    images = [_image(name, folder) for name in (listed if isinstance(listed, list) else [listed])]
    if not (context or turns):
        raise ValueError("it has no messages")
    messages = [_message(turn, folder, marks=bool(images)) for turn in (*context, *turns)]
    messages = _with_images(messages, images)
    unlabelled = max(len(context), 1)
    messages[:unlabelled] = [message._replace(is_label=False) for message in messages[:unlabelled]]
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


def _turns(record: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The turns that are only context, and those among which the assistant's are labels."""

    def as_turns(role: str, value: Any) -> list[Any]:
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
    asked = [
        _text(record[key], key) for key in ("instruction", "input") if record.get(key) is not None
    ]
    history = record.get("history") or []
    if not (
        isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history)
    ):
        raise ValueError("history must be a list of [instruction, output] pairs")
    rounds = [*history, ["\n".join(filter(None, asked)), record.get("output")]]
    roles = ("user", "assistant")
    return [], [
        {"role": role, "content": text}
        for one in rounds
        for role, text in zip(roles, one, strict=True)
    ]


def _message(given: Any, folder: Path, marks: bool) -> Message:
    """A part of `None` stands for the next of the record's listed images."""
    if not isinstance(given, dict):
        raise ValueError("each message must be an object with a role and a content")
    turn = _with_plain_keys(given)
    turn = {new: turn[old] for old, new in _SHAREGPT_KEYS.items() if old in turn} | turn
    role = _text(turn.get("role"), "a message's role").strip().lower()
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
        for part in _parts(item, role, folder, marks)
    ]
    reasoning = _text(turn.get("reasoning_content") or "", "reasoning_content")
    return Message(role, parts, role == "assistant" and weight != 0, reasoning)


def _parts(item: Any, role: str, folder: Path, marks: bool) -> list[str | Path | None]:
    kind = item.get("type") if isinstance(item, dict) else "text"
    if kind == "image":
        name = item.get("image") or item.get("path") or item.get("url")
        return [_image(name, folder) if name else None]
    if kind != "text":
        raise ValueError(f"a message's part has the type {kind!r:.40}; it must be text or image")
    text = _text(item.get("text") if isinstance(item, dict) else item, f"the {role}'s text")
    first, *others = text.split(_IMAGE_MARK) if marks else [text]
    return [x for x in (first, *(y for other in others for y in (None, other))) if x != ""]


def _with_images(messages: list[Message], images: list[Path]) -> list[Message]:
    marks = sum(message.parts.count(None) for message in messages)
    if images and not marks:
        asker = next((message for message in messages if message.role == "user"), messages[0])
        asker.parts[:0] = images
    elif marks != len(images):
        raise ValueError(
            f"the messages have places for {marks} images, and images lists {len(images)}"
        )
    waiting = iter(images)
    return [
        m._replace(parts=[next(waiting) if x is None else x for x in m.parts]) for m in messages
    ]


def _with_system(system: Any, messages: list[Message]) -> list[Message]:
    if system is None or not _text(system, "system"):
        return messages
    if messages[0].role != "system":
        return [Message("system", [system]), *messages]
    if messages[0].parts != [system]:
        raise ValueError("it has a system message, and another text under the key system")
    return messages


def _image(name: Any, folder: Path) -> Path:
    path = folder / _text(name, "an image's path")
    if not os.path.isfile(path):  # noqa: PTH113 (unlike Path's, it takes a name of any length)
        raise ValueError(
            f"the image {name!r:.200} is no file; give its path from {folder.resolve()}"
        )
    return path


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r:.40}; it must be a string")
    if _SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a surrogate pair, which is no character")
    return value
