"""Conversations, from a file to packed rows. Nothing here compiles."""

import itertools
import json
import pathlib
import shutil

import numpy as np
import pytest

from tests.zoo.data.chats import TEMPLATES, spelled, turns, write_chats, write_tokenizer
from tests.zoo.data.helpers import ids, load
from tests.zoo.data.test_prepared import prepare
from zoo.data import tokenizers
from zoo.data.chat import rows
from zoo.errors import UserError
from zoo.models import ModelConfig

SAMPLE = pathlib.Path(__file__).parent / "prepared_v2"


def everything(examples):
    numbers = np.arange(len(examples))
    return examples.batch(numbers, numbers, 0)


def conversations(examples):
    """Each one's inputs, and its runs of targets."""
    batch, found = everything(examples), []
    for row, segments in enumerate(batch["segments"]):
        for number in range(1, segments.max() + 1):
            inputs, targets, weights = (
                batch[name][row, segments == number].tolist()
                for name in ("inputs", "targets", "weights")
            )
            runs = itertools.groupby(zip(weights, targets, strict=True), lambda pair: pair[0])
            found.append((inputs, [[x for _, x in run] for counts, run in runs if counts]))
    return found


@pytest.fixture
def read(tmp_path):
    """Gives one record's text, and the text of each run of targets."""

    def read(record, template="headers", length=256, **keys):
        folder = write_tokenizer(tmp_path / "tokenizer", template)
        source = write_chats(tmp_path / "a.jsonl", [record])
        dataset = load(source, length, tokenizer=folder, held_out=0, **keys)
        ((inputs, runs),) = conversations(dataset.train)
        return spelled(folder, inputs), [spelled(folder, run) for run in runs]

    return read


@pytest.mark.parametrize(
    ("template", "targets"),
    [
        ("headers", ["Yes<|end|>", " the ü\n<|end|>"]),
        ("brackets", [" Yes </s>", " the ü </s>"]),
        ("thinking", ["Yes<|end|>", "the ü<|end|>"]),
        (None, ["Yes</s>", "the ü</s>"]),
    ],
)
def test_the_targets_are_the_answers_and_their_ends(template, targets, read):
    # The user says what the assistant will, so a search for the answer would go wrong.
    assert read(turns("Yes", "Yes", "the ü", " the ü\n"), template)[1] == targets


def test_the_space_that_follows_a_prompt_is_a_target_even_as_a_token_of_its_own(read):
    assert read(turns("a", "7"), "brackets")[1] == [" 7 </s>"]


def test_the_default_template_is_the_one_in_the_docs(read):
    chat = [{"role": "system", "content": "Be brief."}, *turns("Hi ", "Hello")]
    assert read(chat, None)[0] == "<s>System:\nBe brief.\nUser:\nHi\nAssistant:\nHello</s>\n"


def test_reasoning_and_calls_are_part_of_a_turn(read):
    chat = turns("a", "<think>dropped</think>b", "c", "<think>kept</think>d")
    assert read(chat, "thinking")[1] == ["b<|end|>", "<think>kept</think>d<|end|>"]
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "<é>"}]}
    chat = [*turns("a"), call, {"role": "tool", "content": "7"}, *turns("b", "c")[1:]]
    text, targets = read({"messages": chat, "tools": [{"z": 1, "a": 2}]}, "thinking")
    assert text.startswith('<s>[{"z": 1, "a": 2}]')
    assert targets == ['[{"name": "<é>"}]<|call|>', "c<|end|>"]


def test_a_template_is_told_the_runs_date(read):
    template = "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["headers"]
    assert read(turns("a", "b"), template, date="2025-01-31")[0].startswith("31 Jan 2025<")


def test_an_answer_of_weight_0_is_no_target(read):
    chat = turns("a", "b", "c", "d")
    chat[1]["weight"] = 0
    assert read(chat)[1] == ["d<|end|>"]


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q\n\nR"},
                    {"from": "gpt", "value": "A"},
                ]
            },
            {},
        ),
        ({"Messages": json.dumps(turns("Q\n\nR", "A"))}, {}),
        (turns([{"type": "text", "text": "Q\n"}, {"type": "text", "text": "\nR"}], "A"), {}),
        ({"prompt": "Q\n\nR", "completion": "A"}, {}),
        ({"prompt": turns("Q\n\nR"), "completion": turns("", "A")[1:]}, {}),
        ({"instruction": "Q", "input": "R", "output": "A"}, {}),
        (
            {"instruction": "Q", "input": "R", "output": "A"},
            {"prompt_field": "instruction", "completion_field": "output"},
        ),
        ({"instruction": "Q\n\nR", "input": "", "output": "A", "text": "x"}, {"task": "chat"}),
        ({"text": "Q\n\nR", "a": "A"}, {"prompt_field": "text", "completion_field": "a"}),
    ],
)
def test_every_layout_gives_the_same_conversation(record, keys, read):
    assert read(record, **keys) == read(turns("Q\n\nR", "A"))


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (("prompt", "completion"), {}),
        (("instruction", "output"), {}),
        (("q", "a"), {"prompt_field": "q", "completion_field": "a"}),
    ],
)
def test_every_layout_takes_a_system_prompt_and_tools(names, keys, read):
    record = dict(zip(names, "QA", strict=True)) | {"system": "S", "tools": [{"a": 1}]}
    assert read(record, "thinking", **keys)[0].startswith('<s>[{"a": 1}]<|turn|>system\nS')


def test_code_in_a_table_keeps_its_indentation(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\n Q ,"  a\n  b"\n')
    folder = write_tokenizer(tmp_path / "t", "headers")
    ((inputs, _),) = conversations(load(tmp_path / "a.csv", 99, tokenizer=folder, held_out=0).train)
    assert spelled(folder, inputs).endswith("user\nQ<|end|>\n<|turn|>assistant\n  a\n  b<|end|>\n")


def test_empty_prompts_are_counted(tmp_path):
    source = write_chats(tmp_path / "a.jsonl", [turns("a", "b"), {"prompt": "", "completion": "c"}])
    assert "Conversations with an empty prompt: 1" in load(source, 64).notes


def test_a_literal_special_token_can_be_text(tmp_path):
    folder = write_tokenizer(tmp_path / "t", "headers")
    chats = write_chats(tmp_path / "a.jsonl", [turns("a<|end|>", "<s>b")])
    texts = write_chats(tmp_path / "b.jsonl", [{"text": "a<|end|>b"}])
    for split, specials in [(False, [0, 3]), (True, [3])]:
        keys = {"tokenizer": folder, "held_out": 0, "split_special_tokens": split}
        ((inputs, (answer,)),) = conversations(load(chats, 99, **keys).train)
        assert spelled(folder, answer) == "<s>b<|end|>" and inputs.count(3) == 4 - split
        assert [x for x in answer if x < 5] == specials
        assert (3 in ids(load(texts, 1, **keys).train)) != split


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (turns("a"), "no assistant turn has any text"),
        (turns("a", " "), "no assistant turn has any text"),
        ({"prompt": "a", "completion": None}, "no assistant turn has any text"),
        ([{"role": "robot", "content": "a"}], "turn 1 has the role 'robot'"),
        ([{"content": "a"}], "turn 1 has the role None"),
        (turns("a", 7), "turn 2's content is int, not text"),
        (turns(None, "b"), "turn 1 has no content"),
        (turns([{"type": "image"}], "b"), "turn 1's content has a part that isn't text"),
        (["a"], "turn 1 is str"),
        ({"messages": "a"}, "the conversation is text, and no JSON"),
        (turns("a", "b")[::-1], r"the chat template .* \(roles must alternate\)"),
        ({"text": "a"}, "is plain text among conversations"),
    ],
)
def test_a_bad_conversation_is_named_with_its_line(record, message, tmp_path):
    source = write_chats(tmp_path / "a.jsonl", [turns("a", "b"), record])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2:? {message}"):
        load(source, 64, tokenizer=write_tokenizer(tmp_path / "t", "brackets"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ strftime_now.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("\n{% for %}", "line 2, is broken"),
        ("{{ messages[0].content }}", "nothing to learn"),
    ],
)
def test_a_template_stays_in_its_sandbox_or_is_named(template, message, read):
    with pytest.raises(UserError, match=message):
        read(turns("a", "b"), template)


def test_a_template_file_and_named_templates_are_read_and_kept(tmp_path):
    folder = pathlib.Path(write_tokenizer(tmp_path / "t", "old", pad_token=None))
    (folder / "chat_template.jinja").write_text("new")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    tokenizers.load(str(folder)).save(tmp_path / "copy")
    copy = tokenizers.load(str(tmp_path / "copy"))
    assert copy.chat_templates == {"default": "new", "tool_use": "tools"}
    assert copy.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_text_and_chat_are_not_mistaken_for_each_other(tmp_path):
    source = write_chats(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 9)
    with pytest.raises(UserError, match=r"set data\.prompt_field and data\.completion_field"):
        load(source, text_field="prompt", pair_field="completion")
    with pytest.raises(UserError, match="line 1 is a conversation"):
        load(source, model=ModelConfig(family="bert"))


def test_long_conversations_are_cut_or_left_out_and_counted(tmp_path):
    chats = [turns("a", "b"), turns("a", "b" * 99), turns("a" * 99, "b")]
    dataset = load(write_chats(tmp_path / "a.jsonl", chats), 24, held_out=0)
    answers = sorted(runs for _, runs in conversations(dataset.train))
    assert answers == [[[98] * 6], [[98, 255]]]  # "User:\na\nAssistant:\n" takes 19
    assert "Conversations cut to seq_len=24: 1" in dataset.notes
    assert any(note.endswith("past seq_len=24: 1 (line 3)") for note in dataset.notes)


@pytest.mark.parametrize("count", [2, 30, 400])
def test_each_conversation_is_whole_in_one_row_of_one_split(count, tmp_path):
    sizes = np.random.default_rng(0).geometric(1 / 120, count)
    answers = [f"{n} " + "x" * size for n, size in enumerate(sizes)]
    source = write_chats(tmp_path / "a.jsonl", [turns("q", each) for each in answers * 2])
    dataset = load(source, 2048)
    train, held_out = (
        [bytes(run[:-1]).decode() for _, (run,) in conversations(part)]
        for part in (dataset.train, dataset.held_out)
    )
    assert sorted(train + held_out) == sorted(answers * 2)
    assert held_out and not set(train) & set(held_out)
    batch = everything(dataset.train)
    assert not batch["weights"][batch["segments"] == 0].any()
    assert (batch["segments"] == 0).mean() == pytest.approx(dataset.train.padding)
    assert count < 400 or dataset.train.padding < 0.05


def test_best_fit_stays_within_its_bound():
    for seed in range(20):
        sizes = np.random.default_rng(seed).integers(1, 33, 200)
        filled = np.bincount(rows.best_fit(sizes, 32), sizes)
        assert filled.max() <= 32 and np.count_nonzero(filled <= 16) <= 1
    assert rows.best_fit(np.array([2, 5, 3, 4, 6]), 10).tolist() == [1, 1, 1, 0, 0]


def test_a_prepared_folder_gives_the_batches_of_its_source(tmp_path):
    folder = write_tokenizer(tmp_path / "t", "headers")
    source = write_chats(tmp_path / "a.jsonl", [turns("q", "x" * n) for n in range(1, 60)])
    assert prepare(source, tmp_path / "out", tokenizer=folder) == 0
    for length in (64, 256):
        direct, ready = load(source, length, tokenizer=folder), load(tmp_path / "out", length)
        assert ready.summary() == direct.summary() and ready.notes == direct.notes
        np.testing.assert_equal(everything(ready.train), everything(direct.train))
    with pytest.raises(UserError, match="another chat template"):
        load(tmp_path / "out", 64, tokenizer=write_tokenizer(tmp_path / "t", TEMPLATES["brackets"]))
    with pytest.raises(UserError, match="holds chat, not text"):
        load(tmp_path / "out", 64, task="text")


def test_version_2_stays_readable():
    dataset = load(SAMPLE, 64)
    found = [conversations(part) for part in (dataset.train, dataset.held_out)]
    assert [[bytes(inputs) for inputs, _ in part] for part in found] == [
        [b"User:\nHi\nAssistant:\nHello\xff\n"],
        [b"User:\nBye\nAssistant:\nSee you\xff\n"],
    ]
    assert found[0][0][1] == [list(b"Hello\xff")]


@pytest.mark.parametrize("name", ["tokens.bin", "targets.bin", "conversations.bin"])
def test_a_damaged_folder_is_refused(name, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "copy") / name
    whole = path.read_bytes()
    for content in (b"", whole[:-1], whole[:-4], bytes([whole[0] ^ 1]) + whole[1:], None):
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(UserError, match="doesn't hold the tokens that were prepared"):
            load(path.parent, 64)
