"""Turns a file of conversations into examples."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import torch
from PIL import Image, ImageOps

from torch_impl.hf._conversations import Conversation, Message, read_conversations
from torch_impl.hf._examples import Example
from twinspec.checks import check_integer
from twinspec.distill import NO_LABEL
from twinspec.files import blame_line

_MOST_CHARACTERS_IN_A_TOKEN = 256  # to refuse a huge line without tokenizing it
_MARK = "\ue000answer\ue000"  # of private-use characters, so that it stands in no real text


class ChatDataset(torch.utils.data.Dataset[Example]):
    """Every line is checked at once, and a bad one is named. Images are read again at each use.

    The assistant's messages are the labels. The source is the line's `memory`, or else the text before
    its first answer.

    Args:
        path: JSON Lines or a JSON array, with `messages`, `prompt` and `completion`, or records in
            the form of ShareGPT or Alpaca.
        processor: The model's tokenizer, or for images its processor.
        max_length: A longer conversation is refused, not cut.
        max_source_length: The same for a source.
        image_options: For the processor, such as `do_image_splitting=False`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        processor: Any,
        *,
        max_length: int = 2048,
        max_source_length: int = 16_384,
        **image_options: Any,
    ) -> None:
        check_integer("max_length", max_length, 2)
        check_integer("max_source_length", max_source_length, 1)
        self._processor, self._image_options = processor, image_options
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._limits = {"max_length": max_length, "max_source_length": max_source_length}
        self._rows: list[tuple[Example, list[Message] | None]] = []
        for conversation in read_conversations(path):
            with blame_line(path, conversation.line):
                example = self._example(conversation)
                messages = conversation.messages
            self._rows.append(
                (replace(example, extras={}), messages) if _paths(messages) else (example, None)
            )
        if not self._rows:
            raise ValueError(f"{path} holds no example")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        example, messages = self._rows[index]
        if messages is None:
            return example
        return replace(example, extras=self._encode(messages, self._render(messages))[1])

    def _example(self, conversation: Conversation) -> Example:
        messages = conversation.messages
        text = self._render(messages)
        self._fit("max_length", len(text) // _MOST_CHARACTERS_IN_A_TOKEN)
        ids, extras = self._encode(messages, text)
        self._fit("max_length", len(ids))
        labels = [NO_LABEL] * len(ids)
        answers = [at for at, message in enumerate(messages) if message.is_label]
        for at in answers:
            before, through = self._around_answer(messages, at, text)
            start = _shared(ids, self._encode(messages[:at], before)[0])
            end = _shared(ids, self._encode(messages[: at + 1], through)[0])
            labels[start:end] = ids[start:end]
        source = conversation.memory
        if source is None:
            source = "\n".join(_text(message) for message in messages[: answers[0]])
        self._fit("max_source_length", len(source) // _MOST_CHARACTERS_IN_A_TOKEN)
        source_ids = self._tokenizer(source, add_special_tokens=False, verbose=False)["input_ids"]
        self._fit("max_source_length", len(source_ids))
        return Example(ids, labels, source_ids, extras)

    def _around_answer(self, messages: list[Message], at: int, text: str) -> tuple[str, str]:
        """The whole conversation's `text` up to the start of an answer, and up to its end."""
        before, through = self._render(messages[:at], True), self._render(messages[: at + 1])
        if messages[at].reasoning.strip() not in through:
            raise ValueError(
                "an answer has reasoning_content, which the chat template leaves out; "
                "write it into the content, or remove it"
            )
        if text.startswith(before) and text.startswith(through):
            return before, through
        # The template rewrites earlier turns, as Qwen3's does. A mark shows where this one ends up.
        marked = [*messages[:at], messages[at]._replace(parts=[_MARK]), *messages[at + 1 :]]
        before, _, after = self._render(marked).partition(_MARK)
        closing = self._render(marked[: at + 1]).partition(_MARK)[2]
        if not (text.startswith(before) and text.endswith(after) and after.startswith(closing)):
            raise ValueError("the chat template rewrites the answers, so they cannot be marked")
        return before, text[: len(text) - len(after) + len(closing)]

    def _fit(self, limit: str, tokens: int) -> None:
        if tokens > (most := self._limits[limit]):
            raise ValueError(
                f"it has {tokens} tokens or more; shorten it, or raise {limit} from {most}"
            )

    def _render(self, messages: Sequence[Message], asking: bool = False) -> str:
        sees = self._processor is not self._tokenizer
        if _paths(messages) and not (sees and self._processor.chat_template):
            raise ValueError(
                "it has an image; that needs a vision-language model's processor and chat template"
            )
        if not self._processor.chat_template:
            end = self._tokenizer.eos_token or ""
            return "".join(_text(x) + (end if x.role == "assistant" else "\n") for x in messages)
        turns = [
            {"role": x.role, "content": _parts(x) if sees else _text(x)}
            | ({"reasoning_content": x.reasoning} if x.reasoning else {})
            for x in messages
        ]
        try:
            text = self._processor.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=asking
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses it: {error}") from None
        return str(text if asking else text.rstrip("\n"))

    def _encode(self, messages: Sequence[Message], text: str) -> tuple[list[int], dict[str, Any]]:
        """`text` is the rendering of `messages`, which give the images."""
        images = [_open(path) for path in _paths(messages)]
        encoded = self._processor(
            text=[text],
            add_special_tokens=not self._processor.chat_template,
            return_tensors="pt",
            verbose=False,
            **({"images": [images]} | self._image_options if images else {}),
        )
        extras = {
            name: x for name, x in encoded.items() if name not in ("input_ids", "attention_mask")
        }
        return encoded["input_ids"][0].tolist(), extras


def _shared(ids: list[int], prefix: list[int]) -> int:
    """A prefix's last token may merge with what follows it."""
    return next(
        (at for at, (a, b) in enumerate(zip(ids, prefix, strict=False)) if a != b), len(prefix)
    )


def _paths(messages: Sequence[Message]) -> list[Path]:
    return [part for message in messages for part in message.parts if isinstance(part, Path)]


def _text(message: Message) -> str:
    return "".join(part for part in message.parts if isinstance(part, str))


def _parts(message: Message) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"}
        for x in message.parts or [""]
    ]


def _open(path: Path) -> Image.Image:
    """Upright, and on white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):
                image = image.point(lambda level: level / 257)
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image {path} cannot be read: {error}") from None
