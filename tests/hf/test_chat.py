import json

import pytest
import transformers
from PIL import Image

from torch_impl.hf import ChatDataset

pytestmark = pytest.mark.download

PLAIN = {"prompt": "Où?", "completion": "Here."}


def turns(*contents):
    return {
        "messages": [
            {"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)
        ]
    }


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture
def save(tmp_path):
    def write(*records, start="", end="\n"):
        lines = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in records]
        (tmp_path / "data.jsonl").write_bytes((start + end.join(lines)).encode())
        return tmp_path / "data.jsonl"

    return write


def answers(tokenizer, example):
    return tokenizer.decode([label for label in example.labels if label != -100])


def test_the_labels_are_the_assistants_turns_and_the_source_has_no_answer(tokenizer, save):
    first, second = ChatDataset(
        save(turns("A?", "B.", "C?", "D.", "E?"), PLAIN | {"memory": "Notes"}), tokenizer
    )
    assert answers(tokenizer, first) == "B.<|im_end|>D.<|im_end|>"
    assert [tokenizer.decode(x.source_ids) for x in (first, second)] == ["A?", "Notes"]


def test_answers_within_a_prompt_are_no_labels_and_a_roles_case_does_not_count(tokenizer, save):
    messages = turns("A?", "B.", "C?", "D.")["messages"]
    titled = [message | {"role": message["role"].title()} for message in messages]
    shots, chat = ChatDataset(
        save({"prompt": messages[:3], "completion": "D."}, {"messages": titled}), tokenizer
    )
    assert answers(tokenizer, shots) == "D.<|im_end|>"
    assert tokenizer.decode(shots.source_ids) == "A?\nB.\nC?"
    assert answers(tokenizer, chat) == "B.<|im_end|>D.<|im_end|>"


def test_a_model_without_a_chat_template_ends_each_answer(save):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    (example,) = ChatDataset(save(PLAIN), tokenizer)
    assert tokenizer.decode(example.input_ids) == "Où?\nHere.<|endoftext|>"
    assert answers(tokenizer, example) == "Here.<|endoftext|>"


def test_a_file_as_people_save_it_reads_the_same(tokenizer, save):
    clean = list(ChatDataset(save(PLAIN, PLAIN), tokenizer))
    messy = save(
        "",
        PLAIN | {"id": [1], "images": None},
        " ",
        turns(*PLAIN.values()),
        "",
        start="\ufeff",
        end="\r\n",
    )
    assert list(ChatDataset(messy, tokenizer)) == clean


@pytest.mark.slow
def test_every_way_to_place_an_image_reads_the_same(processor, save, tmp_path):
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (9, 9), 65535).save(tmp_path / "white.png")
    text, listed = {"type": "text", "text": "Où?"}, {"images": ["clear.png"]}
    path = save(
        PLAIN | listed,
        PLAIN | {"prompt": "<image>Où?", "image": "white.png"},
        turns([{"type": "image"}, text], "Here.") | listed,
        turns([{"type": "image", "path": "clear.png"}, text], "Here."),
    )
    first, *others = ChatDataset(path, processor, do_image_splitting=False)
    assert answers(processor, first) == " Here.<end_of_utterance>"
    for other in others:
        assert (other.input_ids, other.labels) == (first.input_ids, first.labels)
        assert (other.extras["pixel_values"] == 1).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ({"text": "x"}, "needs messages, or prompt and completion"),
        ({"prompt": "x"}, "no answer"),
        ({"prompt": "x", "completion": " "}, "no answer"),
        (turns("x"), "no answer"),
        ({"prompt": "x", "completion": 4}, "the assistant's text is 4"),
        ({"messages": ["x"]}, "must be an object"),
        ('{"prompt": "\\ud83d", "completion": "x"}', "surrogate"),
        (PLAIN | {"images": ["gone.png"]}, "'gone.png' is not a file"),
        (PLAIN | {"images": ["data.jsonl"]}, "data.jsonl cannot be read"),
        (turns([{"type": "image"}], "x"), "placeholders for 1 images, and images lists 0"),
        (turns([{"type": "audio"}], "x"), "must be text or image"),
        ({"messages": [{"role": "user", "text": "x"}]}, "user's message has no content"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "tool_calls"),
        (turns("a", None, "b", "c"), "assistant's messages is empty"),
        ({"prompt": turns("a", "b")["messages"], "completion": []}, "no answer"),
        (turns(*"x" * 4098), "the limit is 4096"),
        (PLAIN | {"prompt": "word " * 3000}, "raise max_length"),
        (PLAIN | {"memory": "word " * 10**6}, "raise max_source_length"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(processor, save, line, message):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{message}"):
        ChatDataset(save(PLAIN, "", line), processor)


def test_an_image_for_a_text_model_is_named(tokenizer, save):
    with pytest.raises(ValueError, match="line 1: it has an image"):
        ChatDataset(save(PLAIN | {"image": "data.jsonl"}), tokenizer)


CHAT = turns("A?", "B.", "C?", "D.")
SHAREGPT = [
    {"from": ("human", "gpt")[i % 2], "value": x} for i, x in enumerate(["A?", "B.", "C?", "D."])
]
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_turn(at, **changes):
    return {"messages": [x | changes if i == at else x for i, x in enumerate(CHAT["messages"])]}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(with_turn(3, role=" Assistant ") | {"System": "S"}),
        json.dumps({"conversations": SHAREGPT, "system": "S"}),
        json.dumps(
            {
                "instruction": "C?",
                "input": "",
                "output": "D.",
                "history": [["A?", "B."]],
                "system": "S",
            }
        ),
        "\ufeff\r\n" + json.dumps([CHAT | {"system": "S", "id": 7}], indent=2),
    ],
    ids=["spaces and case", "ShareGPT", "Alpaca", "array"],
)
def test_each_form_of_record_gives_the_same_example(tokenizer, save, text):
    (expected,) = ChatDataset(
        save({"messages": [{"role": "system", "content": "S"}, *CHAT["messages"]]}), tokenizer
    )
    assert list(ChatDataset(save(text), tokenizer)) == [expected]


def test_a_turn_of_weight_0_is_no_label_and_a_keys_case_does_not_count(tokenizer, save):
    (example,) = ChatDataset(save(with_turn(1, weight=0) | {"Memory": "M"}), tokenizer)
    assert (answers(tokenizer, example), tokenizer.decode(example.source_ids)) == (
        "D.<|im_end|>",
        "M",
    )


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_turn(3, role="asistant"), "role 'asistant'"),
        (with_turn(0, content=None), "text is None"),
        (with_turn(1, weight=0.5), "weight 0.5"),
        (with_turn(3, reasoning_content="Hm."), "template leaves out"),
    ],
)
def test_what_cannot_be_honoured_is_named_by_its_line(tokenizer, save, record, message, as_array):
    lines = [f"[{json.dumps(CHAT)},", f"{json.dumps(record)}]"] if as_array else [CHAT, record]
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        ChatDataset(save(*lines), tokenizer)


def test_a_template_that_rewrites_earlier_turns_gives_the_right_labels(
    tokenizer, save, monkeypatch
):
    monkeypatch.setattr(tokenizer, "chat_template", THINKING)
    (example,) = ChatDataset(save(with_turn(3, reasoning_content="Hm.")), tokenizer)
    assert answers(tokenizer, example) == "B.<|im_end|><think>Hm.</think>D.<|im_end|>"


@pytest.mark.parametrize("key", ["source", "context", "memroy"])
def test_a_key_that_may_be_meant_as_the_memory_is_refused(save, tokenizer, key):
    with pytest.raises(ValueError, match=f"the key '{key}' would not be read"):
        ChatDataset(save(PLAIN | {key: "A text."}), tokenizer)
    assert len(ChatDataset(save(PLAIN | {key: "A text.", "memory": None}), tokenizer)) == 1
