"""Turns a file of conversations into examples."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from torch_impl.hf._examples import Example
from twinspec.chat import (
    ChatTemplate,
    Conversation,
    Message,
    check_length,
    checked_text,
    normalize_keys,
    parse_conversation,
    read_records,
)
from twinspec.checks import check_integer
from twinspec.files import blame_line

_OTHER_NAMES = re.compile("(source|context|document|passage|memorie)s?")


class ChatDataset(torch.utils.data.Dataset[Example]):
    """A file of conversations as a dataset of `Example`s, rendered with the model's chat template.

    The labels are the assistant's messages. For an attached memory, the source is the record's
    `memory` field, or else the text before its first answer. The constructor tokenizes and checks
    every record. Images are not kept in memory, and are read again each time that an example is fetched.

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
        self._template = _ImageTemplate(processor, image_options)
        self._rows: list[tuple[Example, Conversation | None]] = []
        for line, item in read_records(path):
            with blame_line(path, line):
                record = normalize_keys(item)
                _check_memory_key(record)
                conversation = parse_conversation(record, Path(path).parent)
                ids, labels = self._template.labelled(
                    conversation, max_length, ", or raise max_length from"
                )
                example = Example(
                    ids, labels, self._source(record, conversation, max_source_length)
                )
            has_images = any(message.images for message in conversation.messages)
            if not has_images:
                example = replace(example, extras=self._template.extras(conversation))
            self._rows.append((example, conversation if has_images else None))
        if not self._rows:
            raise ValueError(f"{path} holds no example")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        example, conversation = self._rows[index]
        return (
            replace(example, extras=self._template.extras(conversation))
            if conversation
            else example
        )

    def _source(self, record: dict[str, Any], conversation: Conversation, limit: int) -> list[int]:
        if (source := record.get("memory")) is None:
            first = next(index for index, x in enumerate(conversation.messages) if x.is_label)
            source = "\n".join(message.text for message in conversation.messages[:first])
        remedy = ", or raise max_source_length from"
        check_length(checked_text(source, "memory"), limit, remedy)
        ids: list[int] = self._template.tokenizer(source, add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        check_length(ids, limit, remedy)
        return ids


class _ImageTemplate(ChatTemplate):
    """Tokenizes through the processor, which expands each image into its tokens."""

    def __init__(self, processor: Any, image_options: dict[str, Any]) -> None:
        super().__init__(processor)
        self._image_options = image_options

    def encode(self, messages: Sequence[Message], text: str) -> list[int]:
        return list(self._process(messages, text)["input_ids"][0].tolist())

    def extras(self, conversation: Conversation) -> dict[str, Any]:
        encoded = self._process(conversation.messages, self.render(conversation))
        return {
            name: x for name, x in encoded.items() if name not in ("input_ids", "attention_mask")
        }

    def _process(self, messages: Sequence[Message], text: str) -> Any:
        images = [_load_image(path) for message in messages for path in message.images]
        return self.processor(
            text=[text],
            add_special_tokens=not self.processor.chat_template,
            return_tensors="pt",
            verbose=False,
            **({"images": [images]} | self._image_options if images else {}),
        )


def _check_memory_key(record: dict[str, Any]) -> None:
    """Without `memory` the prompt is the source, which must not happen by a slip."""
    if "memory" in record:
        return
    for key in (key for key, value in record.items() if value):
        if _OTHER_NAMES.fullmatch(key) or difflib.get_close_matches(key, ["memory"], cutoff=0.7):
            raise ValueError(
                f"the key {key!r:.40} would not be read. If it is the text to remember, call it "
                '"memory". If not, remove it, or add "memory": null. To distil, pass the path itself as '
                "the dataset"
            )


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
