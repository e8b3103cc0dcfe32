import json
import math

import numpy as np
import pytest

from twinspec import files
from twinspec.teacher_cache import TeacherCache, cache_jsonl

HALF = math.log(1 / 2)
QUARTER = math.log(1 / 4)
EIGHTH = math.log(1 / 8)
PROMPT = {
    "prompt_token_ids": [5, 6],
    "prompt_logprobs": [
        None,
        {"6": {"logprob": QUARTER, "rank": 2}, "2": {"logprob": HALF, "rank": 1}},
    ],
}
TOP = {"token_id:9": EIGHTH, "token_id:4": QUARTER, "token_id:3": QUARTER}
COMPLETION = {
    "model": "tiny",
    "choices": [PROMPT | {"logprobs": {"tokens": ["token_id:9"], "top_logprobs": [TOP]}}],
}
CHAT_ENTRY = {
    "token": "token_id:9",
    "logprob": EIGHTH,
    "top_logprobs": [{"token": token, "logprob": logp} for token, logp in TOP.items()],
}
CHAT = PROMPT | {"model": "tiny", "choices": [{"logprobs": {"content": [CHAT_ENTRY]}}]}
ECHOED = {
    "tokens": ["token_id:5", "token_id:6", "token_id:9"],
    "top_logprobs": [None, {"token_id:6": QUARTER, "token_id:2": HALF}, TOP],
}
ECHO = {"model": "tiny", "choices": [PROMPT | {"logprobs": ECHOED}]}
BATCH = {"custom_id": "a", "error": None, "response": {"status_code": 200, "body": CHAT}}
LINE = json.dumps(COMPLETION)


def read(tmp_path, content):
    path = tmp_path / "responses.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return cache_jsonl(path, tmp_path / "cache", vocab_size=10, k=2)


def assert_is_the_sample(cache, copies):
    assert (len(cache), cache.info.model) == (copies, "tiny")
    for tokens, teacher in cache:
        assert tokens.tolist() == [5, 6, 9]
        assert teacher.ids.tolist() == [[-1, -1], [2, 6], [3, 4]]
        np.testing.assert_allclose(
            np.exp(teacher.logp), [[0, 0], [0.5, 0.25], [0.25, 0.25]], rtol=1e-6
        )
        np.testing.assert_allclose(teacher.tail_mass, [1, 0.25, 0.5], rtol=1e-6)


@pytest.mark.parametrize(
    "response", [COMPLETION, CHAT, ECHO, BATCH], ids=["completion", "chat", "echo", "batch"]
)
@pytest.mark.parametrize("sort_keys", [False, True])
def test_every_form_of_response_reads_the_same_in_any_key_order(tmp_path, response, sort_keys):
    assert_is_the_sample(read(tmp_path, json.dumps(response, sort_keys=sort_keys)), 1)


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\r\n{LINE}\r\n",
        f"\ufeff{LINE}\n\ufeff{LINE}",
        f"\ufeff\n\n{LINE}\n \t\r\n{LINE}\n\n",
    ],
    ids=["CRLF", "byte-order marks", "blank lines"],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, text):
    assert_is_the_sample(read(tmp_path, text), 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-5], "not valid JSON"),
        ("[1]", "holds a list"),
        ("[" * 100_000, "nested too deeply"),
        ("{}", "choices is missing"),
        ('{"model": "tiny", "choices": [{"text": "hi"}]}', "no log-probabilities"),
        ('{"error": {"message": "out of memory"}}', "request failed.*out of memory"),
        (LINE.replace('"token_id:4"', '"4"'), "'4' is not a token id"),
        (LINE.replace("token_id:4", "token_id:10"), "10 at position 2, outside the vocabulary"),
        (LINE.replace(str(HALF), "3.5"), "3.5 is not a log-probability"),
        (LINE.replace(str(HALF), "NaN"), "nan is not a log-probability"),
        (LINE.replace(str(QUARTER), "-0.01"), "add up to"),
        (LINE.replace("[5, 6]", "null"), "request return_token_ids"),
        (LINE.replace("prompt_", "other_"), "no prompt_token_ids"),
        (LINE.replace('"logprobs"', '"token_ids": [1, 9], "logprobs"'), "different tokens"),
        ('{"object": "chat.completion.chunk"}', "streamed"),
        ('{"response": {"body": {"error": "too long"}}}', "request failed.*too long"),
        (LINE.replace("tiny", "other"), "model is 'other'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_fixing_it_resumes(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"responses.jsonl, line 3: .*{message}"):
        read(tmp_path, f"{LINE}\n\n{line}\n")
    assert_is_the_sample(TeacherCache(tmp_path / "cache", allow_partial=True), 1)
    assert_is_the_sample(read(tmp_path, f"{LINE}\n\n{LINE}\n"), 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no responses"),
        (LINE.encode("utf-16"), "UTF-16"),
        (b'{"a": "\xe9"}', "not UTF-8"),
    ],
)
def test_an_unreadable_file_is_explained_and_writes_nothing(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
    assert not (tmp_path / "cache").exists()


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 100)
    with pytest.raises(ValueError, match="line 1: longer than the limit"):
        read(tmp_path, LINE)


def test_a_chat_response_without_top_logprobs_is_refused(tmp_path):
    choice = {"logprobs": {"content": [CHAT_ENTRY | {"top_logprobs": []}]}}
    with pytest.raises(ValueError, match="request top_logprobs"):
        read(tmp_path, json.dumps(CHAT | {"choices": [choice]}))


@pytest.mark.parametrize("token", [6, 0])
def test_a_prompt_row_that_was_filled_with_zeros_has_no_teacher(tmp_path, token):
    zeros = {"prompt_token_ids": [5, token], "prompt_logprobs": [None, {"0": {"logprob": 0.0}}]}
    assert read(tmp_path, json.dumps(CHAT | zeros))[0].teacher.present.tolist() == [
        False,
        False,
        True,
    ]
