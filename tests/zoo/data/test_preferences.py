"""Pairs of a chosen and a rejected answer, from a file to packed rows. Nothing here compiles."""

import json
import pathlib

import pytest

from tests.zoo.data import rows
from tests.zoo.data.chats import spelled, turns, write_chats, write_tokenizer
from tests.zoo.data.helpers import load
from tests.zoo.data.test_chat import conversations
from tests.zoo.data.test_prepared import prepare
from zoo.commands import main
from zoo.errors import UserError

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "preferences.jsonl"
SYSTEM = {"role": "system", "content": "S"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def pair(prompt="Q", chosen="Yes", rejected="No", **others):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **others}


def whole(*start, **others):
    return {"chosen": turns(*start, "Yes"), "rejected": turns(*start, "No"), **others}


def answer(text):
    return [{"role": "assistant", "content": text}]


def share_gpt(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": x} for n, x in enumerate(texts)]


def sides(examples):
    """Each pair's sides under the tokenizer `bytes`, as their inputs and their targets."""

    def text(ids):
        return bytes(ids).replace(b"\xff", b"$").decode()

    found = [(text(inputs), *map(text, runs)) for inputs, runs in conversations(examples)]
    return sorted(zip(found[::2], found[1::2], strict=True))


def prompts(examples):
    return {chosen[0].rpartition("Assistant:")[0] for chosen, _ in sides(examples)}


@pytest.fixture
def read(tmp_path):
    def read(records, length=0, name="a.jsonl", **keys):
        source = write_chats(tmp_path / name, records)
        return load(source, length, **{"task": "preference", "held_out": 0, **keys})

    return read


ONE, THREE = "User:\nQ\n", "User:\nP\nAssistant:\nA$\nUser:\nQ\n"
HUMAN = "\n\nHuman: P\n\nAssistant: A\n\nHuman: Q\n\nAssistant:"
LAYOUTS = {
    "text": (pair(), ONE),
    "messages": (pair(turns("P", "A", "Q"), answer("Yes"), answer("No")), THREE),
    "mixed": (pair(turns("Q"), "Yes", answer("No")), ONE),
    "ultrafeedback": (whole("Q", prompt="Q", messages=turns("Q", "Yes"), score_chosen=8), ONE),
    "repeated": (whole("Q", prompt=[SYSTEM, *turns("Q")]), "System:\nS\n" + ONE),
    "respaced": (whole("Q", prompt="\xa0Q\n"), ONE),
    "orca": (
        {"system": "S", "question": "Q", "chosen": "Yes", "rejected": "No"},
        "System:\nS\n" + ONE,
    ),
    "alpaca": (
        {"instruction": "Q", "input": "R", "chosen": "Yes", "rejected": "No"},
        "User:\nQ\n\nR\n",
    ),
    "whole": (whole("P", "A", "Q"), THREE),
    "transcripts": ({"chosen": f"{HUMAN} Yes", "rejected": f"{HUMAN} No"}, THREE),
    "transcript as prompt": (pair(HUMAN, " Yes", " No"), THREE),
    "sharegpt": (
        {
            "conversations": share_gpt("P", "A", "Q"),
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        THREE,
    ),
}


@pytest.mark.parametrize(("record", "prompt"), LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_answers_after_the_shared_start_are_targets(record, prompt, read):
    expected = tuple((f"{prompt}Assistant:\n{x}$\n", f"{x}$") for x in ("Yes", "No"))
    assert sides(read([record]).train) == [expected]


@pytest.mark.parametrize("kind", rows.KINDS)
def test_each_kind_of_file_gives_the_same_pairs(kind, tmp_path):
    for record, _ in LAYOUTS.values():
        [expected] = rows.read(write_chats(tmp_path / "b.jsonl", [record]), task="preference")
        if kind in ("csv", "tsv", "xlsx"):
            record = {k: json.dumps(x) if isinstance(x, dict) else x for k, x in record.items()}
        [found] = rows.read(rows.write(tmp_path / f"a.{kind}", [record]), task="preference")
        assert (found.conversation, found.rejected) == (expected.conversation, expected.rejected)


def test_a_transcript_loses_no_words(tmp_path):
    record = pair("Human: Q\n\nAssistant: Well,", " yes\n\nAssistant: yes", " no")
    [found] = rows.read(write_chats(tmp_path / "a.jsonl", [record]), task="preference")
    assert found.conversation.messages == turns("Q", "Well, yes\n\nAssistant: yes")
    assert found.rejected.messages == turns("Q", "Well, no")


def test_fields_may_have_other_names_and_unread_ones_are_listed(read):
    keys = {"prompt_field": "q", "chosen_field": "good", "rejected_field": "bad"}
    dataset = read([{"q": "Q", "good": "Yes", "bad": "No", "margin": 2}], **keys)
    assert sides(dataset.train) == sides(read([pair()]).train)
    assert "Not read: the field 'margin'" in dataset.notes


def test_tools_are_in_the_prompt_and_a_call_is_a_target(read, tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", "thinking")
    dataset = read([pair(chosen=[CALLING], tools=[{"name": "f"}])], tokenizer=folder)
    (inputs, [call]), (others, [words]) = conversations(dataset.train)
    assert '{"name": "f' in spelled(folder, inputs[: -len(call)])
    assert inputs[: -len(call)] == others[: -len(words)]
    assert spelled(folder, call) == f"<think></think>{json.dumps([CALL])}<|call|>"
    assert spelled(folder, words) == "<think></think>No<|end|>"


def test_sides_may_have_several_answers(read):
    record = pair(chosen=turns("Q", "Yes", "Sure?", "Quite")[1:])
    [(chosen, rejected)] = sides(read([record]).train)
    assert (chosen[1:], rejected[1:]) == (("Yes$", "Quite$"), ("No$",))


def test_sides_that_part_at_a_result_are_compared_from_the_call(tmp_path):
    one, other = ([CALLING, {"role": "tool", "content": x}, *answer(x)] for x in "12")
    source = write_chats(tmp_path / "a.jsonl", [pair("Q", one, other)])
    [found] = rows.read(source, task="preference")
    assert found.conversation.targets == found.rejected.targets == [1, 3]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"query": "Q", "chosen": "It is", "rejected": "It isn't"}, None, "data.prompt_field"),
        (whole("Q", prompt="Other"), None, "doesn't hold the record's prompt"),
        (whole("Q") | {"rejected": turns("R", "No")}, None, "differ in turn 1"),
        (pair(turns("Q", "A")), None, "end the prompt with the user's turn"),
        (pair(chosen=str(answer("Yes"))), None, "chosen side is text, and no JSON"),
        (pair(weight=2), None, "its weight is 2"),
        (pair(tools=[{"name": "f"}]), "headers", "no place for the tools"),
        (pair("<|turn|>user\nQ<|end|>\n<|turn|>assistant\n"), "headers", "through it twice"),
        (pair(chosen=turns("Q", "A", "R", "B")[1:]), "thinking", "end each side with its first"),
    ],
)
def test_what_cant_be_trained_as_written_is_refused(record, template, message, read, tmp_path):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}"):
        read([pair(), record], tokenizer=write_tokenizer(tmp_path / "tokenizer", template))


@pytest.mark.parametrize(
    ("record", "task", "remedy"),
    [
        (pair(), "chat", "data.task=preference"),
        (pair(), "", "data.task=preference"),
        ({"messages": turns("Q", "A")}, "preference", "data.task=chat"),
    ],
)
def test_data_for_another_task_gets_that_task_named(record, task, remedy, read):
    with pytest.raises(UserError, match=remedy):
        read([record], 8, task=task)


def test_pairs_that_teach_nothing_are_left_out_and_counted(read):
    long = "x" * 40
    records = [
        pair(),
        pair(rejected=" Yes\n"),  # The template trims it.
        whole("Q") | {"rejected": turns("Q", "Yes")},
        pair(rejected=""),
        pair(chosen=None),
        pair(chosen=long + "a", rejected=long + "b"),
        pair(long),
    ]
    dataset = read(records, 64)
    assert len(sides(dataset.train)) == 1
    assert [x.removeprefix("Pairs left out, ") for x in dataset.notes if "left out" in x] == [
        "which lack an answer: 2 (lines 4, 5)",
        "whose answers are the same: 2 (lines 2, 3)",
        "whose prompt takes over half of seq_len=64: 1 (line 7)",
        "whose answers are the same as far as seq_len=64 holds them: 1 (line 6)",
    ]
    dataset = read(records)  # The length now follows the longest pair.
    assert dataset.length == 128
    assert len(sides(dataset.train)) == 3
    assert not any("cuts" in note for note in dataset.notes)
    for record, message in ((records[1], "are the same: 1"), (records[3], "lacks an answer")):
        with pytest.raises(UserError, match=message):
            read([record])


@pytest.mark.parametrize(
    ("sizes", "kept", "share"),
    [((40, 60), (14, 14), "72.5%"), ((60, 2), (23, 3), "59.4%"), ((2, 60), (3, 23), "59.4%")],
)
def test_both_sides_are_cut_at_one_position(sizes, kept, share, read):
    # The prompt takes 19 tokens. A whole answer takes two more: its end, and a line break.
    dataset = read([pair("Q", "a" * sizes[0], "b" * sizes[1])], 64)
    [found] = sides(dataset.train)
    assert tuple(len(targets) for _, targets in found) == kept
    assert any(f"cuts off {share} of the targets, in 1 of 1 pairs" in x for x in dataset.notes)


def many(start=0, stop=40):
    """Three pairs for each prompt, of which one goes on from it."""
    return [
        record
        for n in range(start, stop)
        for record in (pair(f"q{n}"), pair(f"q{n}", "Sure", "Never"), whole(f"q{n}", "Yes", "So?"))
    ]


def test_pairs_with_one_prompt_stay_on_one_side(read, tmp_path):
    def openings(examples):
        return {prompt.split()[1] for prompt in prompts(examples)}

    dataset = read(many(), held_out=0.25)
    assert (len(sides(dataset.train)), len(sides(dataset.held_out))) == (90, 30)
    assert not openings(dataset.train) & openings(dataset.held_out)
    apart = write_chats(tmp_path / "b.jsonl", [pair("q1", "Other", "Answers")])
    dataset = read(many(0, 3), held_out_source=str(apart))
    assert openings(dataset.train) == {"q0", "q2"}


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_mix_trains_on_no_prompt_that_another_source_holds_out(is_prepared, read, tmp_path):
    held_out = prompts(read(many(0, 20), held_out=0.3).held_out)
    asked = [*(prompt.split()[1] for prompt in held_out), *"abcdefgh"]
    second = write_chats(tmp_path / "b.jsonl", [pair(x, "Aye", "Nay") for x in sorted({*asked})])
    if is_prepared:
        assert prepare(second, tmp_path / "b", task="preference", held_out=0.3) == 0
        second = tmp_path / "b"
    mix = load(f"{tmp_path}/a.jsonl,{second}", 0, task="preference", weights="1,1", held_out=0.3)
    assert any("another source holds them out" in note for note in mix.notes)
    assert not any(prompts(part) & prompts(mix.held_out) for part in mix.train.parts)
    batch = next(mix.train_batches(len(mix.train), seed=0, start=0))
    assert not (batch["segments"].max(axis=1) % 2).any()
    assert {ord("Y"), ord("A")} <= set(batch["targets"][batch["weights"] != 0].tolist())


def test_a_prepared_folder_gives_the_same_rows_and_only_as_pairs(tmp_path, capsys):
    assert prepare(EXAMPLE, tmp_path / "ready", task="preference") == 0
    assert "120 pairs" in capsys.readouterr().out
    direct, ready = (load(x, 0, task="preference") for x in (EXAMPLE, tmp_path / "ready"))
    assert sides(direct.train) == sides(ready.train)
    assert direct.summary() == ready.summary()
    with pytest.raises(UserError, match=r"holds preference, not chat.*data\.task=preference"):
        load(tmp_path / "ready", 0, task="chat")


def test_the_fingerprint_covers_both_sides(read):
    assert (
        len({read([x]).fingerprint for x in (pair(), pair(rejected="Nay"), pair(chosen="Aye"))})
        == 3
    )


def test_preview_marks_both_answers(tmp_path, capsys):
    keys = {
        "source": write_chats(tmp_path / "a.jsonl", [pair()]),
        "task": "preference",
        "held_out": 0,
    }
    flags = [f"--config.data.{key}={value}" for key, value in keys.items()]
    assert main(["preview", "--config=gpt_collage", *flags]) == 0
    chosen, rejected = capsys.readouterr().out.split("--- Pair 1, ")[1:]
    assert chosen.startswith("chosen ---\nUser:\nQ\nAssistant:\n⟦Yes")
    assert rejected.startswith("rejected ---\nUser:\nQ\nAssistant:\n⟦No")
