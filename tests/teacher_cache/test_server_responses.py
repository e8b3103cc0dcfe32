"""SGLang's responses, and those whose tokens are text."""

import json
import math

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from twinspec.teacher_cache import cache_jsonl
from twinspec.teacher_cache._token_texts import TokenTexts

HALF, QUARTER, EIGHTH = (math.log(1 / x) for x in (2, 4, 8))
META = {
    "finish_reason": {"type": "length", "length": 1},
    "prompt_tokens": 2,
    "completion_tokens": 1,
    "input_token_logprobs": [[None, 5, None], [QUARTER, 6, None]],
    "input_top_logprobs": [None, [[HALF, 2, None]]],
    "output_token_logprobs": [[EIGHTH, 9, "x"]],
    "output_top_logprobs": [[[QUARTER, 4, "y"], [QUARTER, 3, "z"]]],
}
LAST_ONLY = {"input_token_logprobs": [[None, 6, None]], "input_top_logprobs": [None]}
PIECES = ["<unk>", "a", "▁the", "the", "▁", "<0xE2>", "<0x61>", "é", "12"]


@pytest.fixture
def read(tmp_path):
    def read(response, **options):
        (tmp_path / "lines.jsonl").write_text(json.dumps(response))
        options = {"vocab_size": 10, "k": 2} | options
        return cache_jsonl(tmp_path / "lines.jsonl", tmp_path / "cache", **options)

    return read


@pytest.fixture
def tokenizer():
    """Decodes as Llama 2's does."""
    core = Tokenizer(models.WordLevel({piece: at for at, piece in enumerate(PIECES)}, "<unk>"))
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    core.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=core)


def sglang(**changes):
    return {"text": "x", "meta_info": META | changes}


def chat(*rows, content=None, **extra):
    """A row lists its own token first. A token is a text, or a text and its bytes."""

    def entry(token):
        text, raw = token if isinstance(token, tuple) else (token, None)
        return {"token": text, "bytes": raw, "logprob": QUARTER}

    entries = [entry(row[0]) | {"top_logprobs": list(map(entry, row))} for row in rows]
    choice = {"message": {"content": content}, "logprobs": {"content": entries}}
    return {"prompt_token_ids": [1], "choices": [choice | extra]}


def reasoned(tokens, of):
    details = {"reasoning_tokens": tokens}
    return {"usage": {"completion_tokens": of, "completion_tokens_details": details}}


def test_reasoning_that_is_listed_is_kept(read, tokenizer):
    (found,) = read(chat(["a"], ["a"], ["a"]) | reasoned(2, of=4), tokenizer=tokenizer)
    assert len(found.tokens) == 4


@pytest.mark.parametrize("copies", [None, 2], ids=["one response", "a batch"])
def test_sglangs_prompt_and_answer_are_one_sequence(read, copies):
    cache = read([sglang()] * copies if copies else sglang())
    assert len(cache) == (copies or 1)
    tokens, teacher = cache[-1]
    assert (tokens.tolist(), teacher.ids.tolist()) == ([5, 6, 9], [[-1, -1], [2, 6], [3, 4]])
    np.testing.assert_allclose(teacher.tail_mass, [1, 0.25, 0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("response", "options", "tokens", "present"),
    [
        (sglang(**LAST_ONLY), {"require_prompt": False}, [9], [1]),
        (sglang(**LAST_ONLY) | {"input_ids": [5, 6]}, {}, [5, 6, 9], [0, 0, 1]),
        (sglang(), {"temperature": 2.0}, [5, 6, 9], [0, 0, 1]),
        (
            sglang(completion_tokens=0, output_token_logprobs=[], output_top_logprobs=[]),
            {},
            [5, 6],
            [0, 1],
        ),
    ],
    ids=["no prompt", "the prompt added", "a prompt is always at 1", "scoring only"],
)
def test_only_what_sglang_has_scored_gets_a_teacher(read, response, options, tokens, present):
    (found,) = read(response, **options)
    assert (found.tokens.tolist(), found.teacher.present.tolist()) == (tokens, present)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (sglang(**LAST_ONLY), "logprob_start_len=0"),
        (sglang() | {"input_ids": [5, 7]}, "different tokens"),
        (sglang(input_top_logprobs=None, output_top_logprobs=None), "top_logprobs_num"),
        (sglang(finish_reason=None), "streamed"),
        (sglang(finish_reason={"type": "abort", "message": "too long"}), r"failed \(too long"),
        (sglang(completion_tokens=3), "1 output_token_logprobs for 3 tokens"),
        (sglang(output_top_logprobs=[[], []]), "2 output_top_logprobs for 1 tokens"),
        (sglang(output_token_logprobs=[-1.0]), "not a list of a log-probability"),
    ],
)
def test_a_bad_sglang_line_is_named(read, response, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read(response)


def test_texts_become_ids_with_their_spaces_and_bytes(read, tokenizer):
    rows = [" the", "the"], ["a", "\ufffd"], [("\\xe2", [0xE2]), "12"], ["é", "bytes:\\xe2"]
    ((tokens, teacher),) = read(chat(*rows), tokenizer=tokenizer)
    assert tokens.tolist() == [1, 2, 1, 5, 7]
    assert teacher.ids[1:].tolist() == [[2, 3], [1, -1], [5, 8], [5, 7]]
    np.testing.assert_allclose(teacher.tail_mass[1:], [0.5, 0.75, 0.5, 0.5], rtol=1e-6)


def test_a_completions_key_that_looks_like_a_number_is_text(read, tokenizer):
    logprobs = {"tokens": ["12"], "top_logprobs": [{"12": HALF, " ": QUARTER}]}
    (found,) = read(
        {"choices": [{"logprobs": logprobs}]}, tokenizer=tokenizer, require_prompt=False
    )
    assert (found.tokens.tolist(), found.teacher.ids.tolist()) == ([8], [[8, 4]])


def test_an_echoed_token_outside_its_top_k_keeps_its_teacher(read, tokenizer):
    logprobs = {
        "tokens": ["a", "é"],
        "token_logprobs": [None, EIGHTH],
        "top_logprobs": [None, {"a": HALF}],
    }
    (found,) = read({"choices": [{"logprobs": logprobs}]}, tokenizer=tokenizer)
    assert found.teacher.ids.tolist() == [[-1, -1], [1, 7]]


def test_listed_ids_settle_a_token_whose_text_is_lost(read, tokenizer):
    (found,) = read(chat(["\ufffd", "a"], token_ids=[5]), tokenizer=tokenizer)
    assert (found.tokens.tolist(), found.teacher.ids[1].tolist()) == ([1, 5], [1, 5])


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (chat(["a", "cat"]), "no token 'cat'; pass the teacher's own"),
        (chat(["\ufffd", "a"]), "could be any of several"),
        (chat(["a"], ["the"], content="a the"), "other spaces than the answer"),
        (chat(["é"], ["a"], ["the"], ["12"], content="a the"), "other spaces than the answer"),
        (chat(["a"]) | {"usage": {"prompt_tokens": 7}}, "the server counted 7"),
        (chat(["a"]) | reasoned(4, of=5), "reasoned for 4 tokens that the response does not list"),
        ({"object": "text_completion", "choices": [{"finish_reason": None}]}, "streamed"),
        (chat([("a", [300])]), "has invalid bytes"),
    ],
)
def test_a_text_that_names_no_one_token_is_refused(read, tokenizer, response, message):
    with pytest.raises(ValueError, match=message):
        read(response, tokenizer=tokenizer)


@pytest.mark.download
def test_every_token_of_gpt2_is_found_by_its_bytes():
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts, byte_of = TokenTexts(tokenizer), {x: byte for byte, x in bytes_to_unicode().items()}
    for piece, token in tokenizer.get_vocab().items():
        raw = [byte_of[character] for character in piece]
        assert texts.find("", raw) == (None if "\ufffd".encode() in bytes(raw) else token)


@pytest.mark.parametrize("is_echoed", [False, True])
def test_a_prompt_is_scored_at_temperature_1_so_it_has_no_teacher_at_another(read, is_echoed):
    rows = [None, {"token_id:6": HALF}, {"token_id:9": HALF}]
    logprobs = {"tokens": ["token_id:5", "token_id:6", "token_id:9"], "top_logprobs": rows}
    choice = {"prompt_token_ids": [5, 6], "logprobs": logprobs}
    if not is_echoed:
        choice["logprobs"] = {name: values[2:] for name, values in logprobs.items()}
        choice["prompt_logprobs"] = [None, {"6": {"logprob": HALF}}]
    (sequence,) = read({"choices": [choice]}, temperature=2.0)
    assert sequence.teacher.present.tolist() == [False, False, True]


def test_an_indented_array_is_named_as_the_cause(tmp_path):
    (tmp_path / "array.json").write_text(json.dumps([{"meta_info": META}], indent=2))
    with pytest.raises(ValueError, match="spread over several lines"):
        cache_jsonl(tmp_path / "array.json", tmp_path / "cache", vocab_size=10, k=2)
