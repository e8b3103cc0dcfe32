"""Fills a teacher cache from JSON Lines of an inference server's responses."""

import math
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from twinspec.distill import EMPTY_SLOT, TeacherTopK
from twinspec.files import blame_line, read_json_lines
from twinspec.teacher_cache import _openai, _sglang
from twinspec.teacher_cache._fields import STREAMED, Position, failed_request, optional
from twinspec.teacher_cache._manifest import TeacherInfo
from twinspec.teacher_cache._reader import TeacherCache
from twinspec.teacher_cache._token_texts import TokenTexts
from twinspec.teacher_cache._writer import TeacherCacheWriter


def cache_jsonl(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    vocab_size: int,
    k: int = 20,
    model: str | None = None,
    temperature: float = 1.0,
    require_prompt: bool = True,
    tokenizer: Any = None,
) -> TeacherCache:
    """Fills a teacher cache from a JSON Lines file of an inference server's responses.

    Each choice of each response becomes one sequence: its prompt, followed by its answer. Running the
    same call again resumes an interrupted one.

    Args:
        path: A UTF-8 file with one response, or a list of them, on each line. A response is an
            OpenAI-style completion or chat completion, such as vLLM's, either bare or wrapped by a
            batch runner; or a response of SGLang's `/generate`.
        folder: The cache folder to write.
        vocab_size: The number of rows in the teacher's output head.
        k: How many of the likeliest candidates to keep at each position. The rest go to the tail.
        model: The teacher's name. The default is the name in the responses, which must all agree.
        temperature: The temperature at which the server computed the answers' log-probabilities. It
            is only recorded; the numbers are not rescaled.
        require_prompt: If False, a response without its prompt's ids is stored as the answer alone.
        tokenizer: The teacher's tokenizer from transformers, for responses whose tokens are text.

    Returns:
        The finished cache, open for reading.

    Raises:
        ValueError: If a line is invalid. The message gives its number, and earlier lines stay stored.

    Examples:
        The prompt's two tokens have no log-probabilities, so only the answer has a teacher.

        >>> import json
        >>> from pathlib import Path
        >>> from twinspec.teacher_cache import cache_jsonl
        >>> top = {"token_id:9": -0.5, "token_id:4": -1.5}
        >>> logprobs = {"tokens": ["token_id:9"], "top_logprobs": [top]}
        >>> response = {"choices": [{"prompt_token_ids": [5, 6], "logprobs": logprobs}]}
        >>> _ = Path("responses.jsonl").write_text(json.dumps(response))
        >>> tokens, teacher = cache_jsonl("responses.jsonl", "cache", vocab_size=10, k=2)[0]
        >>> tokens.tolist(), teacher.ids.tolist()
        ([5, 6, 9], [[-1, -1], [-1, -1], [9, 4]])
        >>> round(teacher.tail_mass[2].item(), 4)  # 1 - exp(-0.5) - exp(-1.5)
        0.1703
    """
    info = TeacherInfo(
        model=model or "", vocab_size=vocab_size, k=min(k, vocab_size), temperature=temperature
    )
    texts = None if tokenizer is None else TokenTexts(tokenizer)
    with ExitStack() as stack:
        writer = None
        for number, record in read_json_lines(path, lists=True):
            with blame_line(path, number):
                response = _unwrap(record)
                if "meta_info" in response and "choices" not in response:
                    found = [_sglang.sequence(response, require_prompt, temperature)]
                else:
                    found = list(_openai.sequences(response, require_prompt, texts, temperature))
                sequences = [_to_arrays(positions, info) for positions in found]
                name = model or optional(response, "model", str) or "unknown"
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
        raise failed_request(error)
    if record.get("object") == "chat.completion.chunk":
        raise ValueError(STREAMED)
    inner = optional(record, "response", dict) or optional(record, "body", dict)
    return record if inner is None else _unwrap(inner)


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
