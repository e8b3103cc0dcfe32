"""Reads conversations for supervised fine-tuning from JSON Lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from twinspec.files import blame_line, read_json_lines

MAX_MESSAGES = 4096
_IMAGE_MARK = "<image>"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Message(NamedTuple):
    """Each part is a text, or the path of an image."""

    role: str
    parts: list[str | Path]


class Conversation(NamedTuple):
    """It ends with an answer.

    Attributes:
        memory: The text to write, if the line gives one.
        prompt_turns: How many messages are in a `prompt`, where the assistant's are no labels.
    """

    line: int
    messages: list[Message]
    memory: str | None
    prompt_turns: int


def read_conversations(path: str | os.PathLike[str]) -> Iterator[Conversation]:
    """Each line holds `messages`, or `prompt` and `completion`. Images are relative to the file."""
    for number, record in read_json_lines(path):
        with blame_line(path, number):
            memory = None if record.get("memory") is None else _text(record["memory"], "memory")
            messages = _messages(record, Path(path).parent)
            prompt = record.get("prompt")
            turns = (
                len(prompt) if isinstance(prompt, list) and record.get("messages") is None else 1
            )
            if len(messages) <= turns:
                raise ValueError("it has no answer: the completion holds no assistant message")
        yield Conversation(number, messages, memory, max(turns, 1))


def _messages(record: dict[str, Any], folder: Path) -> list[Message]:
    turns = _turns(record)
    if len(turns) > MAX_MESSAGES:
        raise ValueError(f"it has {len(turns)} messages, and the limit is {MAX_MESSAGES}")
    listed = record.get("images") or record.get("image") or []
    images = [_image(name, folder) for name in (listed if isinstance(listed, list) else [listed])]
    read = [_message(turn, folder, marks=bool(images)) for turn in turns]
    places = sum(part is None for _, parts in read for part in parts)
    if images and not places:
        asker = next((parts for role, parts in read if role == "user"), read[0][1])
        asker[:0] = images
    elif places != len(images):
        raise ValueError(
            f"the messages have places for {places} images, and images lists {len(images)}"
        )
    waiting = iter(images)
    messages = [
        Message(role, [next(waiting) if x is None else x for x in parts]) for role, parts in read
    ]
    while messages and messages[-1].role != "assistant":
        messages.pop()
    if not (messages and any(isinstance(x, str) and x.strip() for x in messages[-1].parts)):
        raise ValueError(
            "it has no answer: the completion or the last assistant message is empty or missing"
        )
    if len(messages) == 1:
        raise ValueError("it has an answer but no prompt")
    if not all(message.parts for message in messages if message.role == "assistant"):
        raise ValueError("one of the assistant's messages is empty")
    return messages


def _turns(record: dict[str, Any]) -> list[Any]:
    if record.get("messages") is not None:
        if not (isinstance(record["messages"], list) and record["messages"]):
            raise ValueError("messages must be a list of objects with a role and a content")
        return record["messages"]
    if record.get("prompt") is None:
        raise ValueError(
            f"it needs messages, or prompt and completion; its keys are {list(record)[:20]}"
        )
    turns: list[Any] = []
    for key, role in ("prompt", "user"), ("completion", "assistant"):
        value = record.get(key)
        turns += value if isinstance(value, list) else [{"role": role, "content": value}]
    return turns or [None]


def _message(turn: Any, folder: Path, marks: bool) -> tuple[str, list[str | Path | None]]:
    """`None` stands for the next of the line's listed images."""
    if not isinstance(turn, dict):
        raise ValueError("each message must be an object with a role and a content")
    role = _text(turn.get("role"), "a message's role").lower()
    content = turn.get("content")
    if turn.get("tool_calls"):
        raise ValueError(
            "a message has tool_calls, which are not read; write them into its content"
        )
    if "content" not in turn:
        raise ValueError(f"the {role}'s message has no content; its keys are {list(turn)[:20]}")
    parts: list[str | Path | None] = []
    for part in content if isinstance(content, list) else ["" if content is None else content]:
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind == "text":
            text = _text(part.get("text") if isinstance(part, dict) else part, f"the {role}'s text")
            first, *others = text.split(_IMAGE_MARK) if marks else [text]
            parts += [
                x for x in (first, *(y for other in others for y in (None, other))) if x != ""
            ]
        elif kind == "image" and isinstance(part, dict):
            name = part.get("image") or part.get("path") or part.get("url")
            parts.append(_image(name, folder) if name else None)
        else:
            raise ValueError(
                f"a message's part has the type {kind!r:.40}; it must be text or image"
            )
    return role, parts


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
