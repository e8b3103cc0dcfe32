"""Turns a file of conversations into examples."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import torch
from PIL import Image, ImageOps

from torch_impl.hf._chat.conversations import Conversation, Message, read_conversations
from torch_impl.hf._chat.examples import Example
from twinspec.checks import check_integer
from twinspec.distill import NO_LABEL
from twinspec.files import blame_line

_MAX_CHARACTERS_PER_TOKEN = 256  # lets a huge record be rejected without tokenizing it
_PLACEHOLDER = "\ue000answer\ue000"  # private-use characters, which real text lacks


class ChatDataset(torch.utils.data.Dataset[Example]):
    """A file of conversations as a dataset of `Example`s, rendered with the model's chat template.

    The labels are the assistant's messages. The source is the record's `memory` field, or else the
    text before its first answer. The constructor tokenizes and checks every record. Images are not
    kept in memory, and are read again each time that an example is fetched.

    Args:
        path: A JSON Lines file or a JSON array. Each record has `messages`, or `prompt` and
            `completion`, or is in the ShareGPT or Alpaca format. Image paths are relative to the file.
        processor: The model's tokenizer, or its processor if there are images. Without a chat
            template, a newline ends each prompt and the end-of-sequence token ends each answer.
        max_length: The most tokens in a conversation. Nothing is truncated.
        max_source_length: The most tokens in a source.
        **image_options: Passed to `processor` with the images, such as `do_image_splitting=False`.

    Raises:
        ValueError: If the file is empty, or a record is malformed or too long. The message gives
            the record's line.

    Examples:
        >>> import json, pathlib
        >>> from transformers import AutoTokenizer
        >>> from torch_impl.hf import ChatDataset
        >>> record = {"prompt": "Who plays?", "completion": "Anna.", "memory": "Anna plays chess."}
        >>> _ = pathlib.Path("chat.jsonl").write_text(json.dumps(record))
        >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> example = ChatDataset("chat.jsonl", tokenizer)[0]
        >>> tokenizer.decode([label for label in example.labels if label != -100])
        'Anna.<|im_end|>'
        >>> tokenizer.decode(example.source_ids)
        'Anna plays chess.'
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
                (replace(example, extras={}), messages)
                if _image_paths(messages)
                else (example, None)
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
        self._check_length("max_length", len(text) // _MAX_CHARACTERS_PER_TOKEN)
        ids, extras = self._encode(messages, text)
        self._check_length("max_length", len(ids))
        labels = [NO_LABEL] * len(ids)
        answers = [index for index, message in enumerate(messages) if message.is_label]
        for index in answers:
            before, through = self._answer_prefixes(messages, index, text)
            start = _common_prefix_length(ids, self._encode(messages[:index], before)[0])
            end = _common_prefix_length(ids, self._encode(messages[: index + 1], through)[0])
            labels[start:end] = ids[start:end]
        source = conversation.memory
        if source is None:
            source = "\n".join(_text(message) for message in messages[: answers[0]])
        self._check_length("max_source_length", len(source) // _MAX_CHARACTERS_PER_TOKEN)
        source_ids = self._tokenizer(source, add_special_tokens=False, verbose=False)["input_ids"]
        self._check_length("max_source_length", len(source_ids))
        return Example(ids, labels, source_ids, extras)

    def _answer_prefixes(self, messages: list[Message], index: int, text: str) -> tuple[str, str]:
        """Returns the prefixes of the rendered `text` that end before and after an answer."""
        before, through = self._render(messages[:index], True), self._render(messages[: index + 1])
        if messages[index].reasoning.strip() not in through:
            raise ValueError(
                "an answer has reasoning_content, which the chat template leaves out; "
                "write it into the content, or remove it"
            )
        if text.startswith(before) and text.startswith(through):
            return before, through
        # The template rewrites earlier turns, as Qwen3's does, so locate this one by a placeholder.
        marked = [
            *messages[:index],
            messages[index]._replace(parts=[_PLACEHOLDER]),
            *messages[index + 1 :],
        ]
        before, _, after = self._render(marked).partition(_PLACEHOLDER)
        closing = self._render(marked[: index + 1]).partition(_PLACEHOLDER)[2]
        if not (text.startswith(before) and text.endswith(after) and after.startswith(closing)):
            raise ValueError("the chat template rewrites the answers, so they cannot be marked")
        return before, text[: len(text) - len(after) + len(closing)]

    def _check_length(self, limit: str, tokens: int) -> None:
        if tokens > (maximum := self._limits[limit]):
            raise ValueError(
                f"it has {tokens} tokens or more; shorten it, or raise {limit} from {maximum}"
            )

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        is_multimodal = self._processor is not self._tokenizer
        if _image_paths(messages) and not (is_multimodal and self._processor.chat_template):
            raise ValueError(
                "it has an image; that needs a vision-language model's processor and chat template"
            )
        if not self._processor.chat_template:
            end = self._tokenizer.eos_token or ""
            return "".join(_text(x) + (end if x.role == "assistant" else "\n") for x in messages)
        turns = [
            {"role": x.role, "content": _content_parts(x) if is_multimodal else _text(x)}
            | ({"reasoning_content": x.reasoning} if x.reasoning else {})
            for x in messages
        ]
        try:
            text = self._processor.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template rejects it: {error}") from None
        return str(text if add_generation_prompt else text.rstrip("\n"))

    def _encode(self, messages: Sequence[Message], text: str) -> tuple[list[int], dict[str, Any]]:
        """Tokenizes `text`, the rendering of `messages`, and processes their images."""
        images = [_load_image(path) for path in _image_paths(messages)]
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


def _common_prefix_length(ids: list[int], prefix: list[int]) -> int:
    """Counts the shared leading tokens. A prefix's last token may merge with the text after it."""
    return next(
        (index for index, (a, b) in enumerate(zip(ids, prefix, strict=False)) if a != b),
        len(prefix),
    )


def _image_paths(messages: Sequence[Message]) -> list[Path]:
    return [part for message in messages for part in message.parts if isinstance(part, Path)]


def _text(message: Message) -> str:
    return "".join(part for part in message.parts if isinstance(part, str))


def _content_parts(message: Message) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"}
        for x in message.parts or [""]
    ]


def _load_image(path: Path) -> Image.Image:
    """Applies the EXIF orientation, and puts transparent areas on a white background."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):
                image = image.point(lambda level: level / 257)
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image {path} cannot be read: {error}") from None
