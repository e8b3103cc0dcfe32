"""Renders a conversation with a chat template, and finds the tokens of the assistant's turns.

Few templates mark those turns. So each is found by rendering the conversation up to it and through
it, and comparing the tokens with those of the whole.
"""

import re
from collections.abc import Sequence
from typing import Any

import jinja2

from twinspec.chat._conversations import Conversation, Message
from twinspec.distill import NO_LABEL

_MAX_CHARACTERS_PER_TOKEN = 256  # lets a huge record be rejected without tokenizing it
_PLACEHOLDER = "\ue000answer\ue000"  # private-use characters, which real text lacks


def check_length(content: str | Sequence[int], limit: float, remedy: str) -> None:
    """Checks a list of tokens, or a text by the fewest tokens that it can have."""
    tokens = len(content) // (_MAX_CHARACTERS_PER_TOKEN if isinstance(content, str) else 1)
    if tokens > limit:
        raise ValueError(f"it has {tokens} tokens or more; shorten it{remedy} {limit}")


class ChatTemplate:
    """A tokenizer's or a processor's template.

    Without one, a newline ends each prompt and the end-of-sequence token ends each answer.
    """

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)

    def labelled(
        self, conversation: Conversation, limit: float, remedy: str
    ) -> tuple[list[int], list[int]]:
        """Returns the tokens, and a copy with -100 outside the answers. There may be `limit` of them."""
        messages, text = conversation.messages, self.render(conversation)
        check_length(text, limit, remedy)
        ids = self.encode(messages, text)
        check_length(ids, limit, remedy)
        labels = [NO_LABEL] * len(ids)
        for index in (index for index, message in enumerate(messages) if message.is_label):
            before, through = self._answer_prefixes(conversation, index, text)
            start = _common_prefix_length(ids, self.encode(messages[:index], before))
            end = _common_prefix_length(ids, self.encode(messages[: index + 1], through))
            labels[start:end] = ids[start:end]
        return ids, labels

    def check_last_prompt(self, conversation: Conversation) -> None:
        """A sample continues the tokens before the last answer, so those must be a real prompt."""
        messages = conversation.messages
        if last := max((index for index, x in enumerate(messages) if x.is_label), default=0):
            prompt = self.render(conversation._replace(messages=messages[:last]), True)
            if not self.render(conversation).startswith(prompt):
                raise ValueError(
                    "the chat template opens its last answer otherwise than one to be generated, "
                    "as with <think>; for on_policy, leave that answer out"
                )

    def render(self, conversation: Conversation, is_prompt: bool | None = None) -> str:
        """A prompt ends with the opening of the assistant's turn. By default, one without an answer is."""
        messages, is_multimodal = conversation.messages, self.processor is not self.tokenizer
        is_prompt = messages[-1].role != "assistant" if is_prompt is None else is_prompt
        if any(x.images for x in messages) and not (is_multimodal and self.processor.chat_template):
            raise ValueError(
                "it has an image; that needs a vision-language model's processor and chat template"
            )
        if not self.processor.chat_template:
            end = self.tokenizer.eos_token or ""
            return "".join(x.text + (end if x.role == "assistant" else "\n") for x in messages)
        turns = [
            {"role": x.role, "content": _content_parts(x) if is_multimodal else x.text}
            | dict(x.reasoning)
            for x in messages
        ]
        try:
            text = self.processor.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=is_prompt, **conversation.options
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template rejects it: {error}") from None
        return str(text if is_prompt else text.rstrip("\n"))

    def encode(self, messages: Sequence[Message], text: str) -> list[int]:
        """Tokenizes `text`, the rendering of `messages`."""
        if any(x.images for x in messages):
            raise ValueError("it has an image, and only text can be distilled")
        add = not self.processor.chat_template  # a template writes the special tokens itself
        return list(self.tokenizer(text, add_special_tokens=add, verbose=False)["input_ids"])

    def _answer_prefixes(
        self, conversation: Conversation, index: int, text: str
    ) -> tuple[str, str]:
        """Returns the prefixes of the rendered `text` that end before and after an answer."""

        def render(messages: list[Message], is_prompt: bool = False) -> str:
            return self.render(conversation._replace(messages=messages), is_prompt)

        messages = conversation.messages
        before, through = render(messages[:index], True), render(messages[: index + 1])
        _check_nothing_left_out(messages[index], through)
        if text.startswith(before) and text.startswith(through):
            return before, through
        # The template rewrites earlier turns, as Qwen3's does, so locate this one by a placeholder.
        marked = [*messages]
        marked[index] = messages[index]._replace(parts=[_PLACEHOLDER])
        before, _, after = render(marked).partition(_PLACEHOLDER)
        closing = render(marked[: index + 1]).partition(_PLACEHOLDER)[2]
        is_unclosed = not closing
        if not after.startswith(closing):  # The last turn has an ending of its own, as in Phi-3.
            closing = max(filter(after.startswith, self.tokenizer.get_added_vocab()), default="")
        if not (text.startswith(before) and text.endswith(after) and (closing or is_unclosed)):
            raise ValueError("the chat template rewrites the answers, so they cannot be marked")
        return before, text[: len(text) - len(after) + len(closing)]


def _check_nothing_left_out(answer: Message, rendered: str) -> None:
    """Templates change the spaces round an answer's reasoning, and some drop it altogether."""
    shown = "".join(rendered.split())
    texts = [("content", x) for x in answer.parts if isinstance(x, str)]
    for key, text in (*answer.reasoning.items(), *texts):
        if not all("".join(piece.split()) in shown for piece in re.split("</?think>", text)):
            raise ValueError(
                f"the chat template leaves out some of an answer's {key}, such as its reasoning; "
                "remove that, or set a chat_template that keeps it"
            )


def _common_prefix_length(ids: list[int], prefix: list[int]) -> int:
    """Counts the shared leading tokens. A prefix's last token may merge with the text after it."""
    return next(
        (index for index, (a, b) in enumerate(zip(ids, prefix, strict=False)) if a != b),
        len(prefix),
    )


def _content_parts(message: Message) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"}
        for x in message.parts or [""]
    ]
