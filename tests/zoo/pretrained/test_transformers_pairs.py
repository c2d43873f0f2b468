"""Pairs against `transformers`, called as TRL calls it, and under the templates that TRL ships."""

import re

import pytest

from tests.zoo import downloads
from tests.zoo.data import chats
from tests.zoo.data.chats import turns, write_chats
from tests.zoo.data.helpers import load
from tests.zoo.data.test_chat import conversations
from tests.zoo.data.test_preferences import HUMAN, answer, pair, whole
from tests.zoo.pretrained import test_transformers_templates as templates

transformers = pytest.importorskip("transformers")

FIRST_VERSIONS = [x for x in templates.TEMPLATES if not re.search(r"_v\d+$|training", x.stem)]
PLAIN = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"


def ours(record, tokenizer, folder):
    source = write_chats(folder / "a.jsonl", [record])
    return load(source, 0, task="preference", tokenizer=str(tokenizer), held_out=0)


def by_trl(record, tokenizer):
    """The ids of the prompt and of both answers, by the calls that `DPOTrainer` makes."""
    prompt, sides = record["prompt"], (record["chosen"], record["rejected"])
    if isinstance(prompt, str):
        start = tokenizer.encode(prompt)
        wholes = [tokenizer.encode(prompt + side + tokenizer.eos_token) for side in sides]
    else:
        start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        wholes = [tokenizer.apply_chat_template(prompt + side)["input_ids"] for side in sides]
    return start, *(ids[len(start) :] for ids in wholes)


@pytest.mark.download
def test_a_published_template_gives_the_ids_of_trl(tmp_path):
    downloads.require(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    explicit = pair(turns("P", "A", "Q"), answer("Yes"), answer("No"))
    unusual = turns("größer 12", "🙂", "Q")
    for record, as_messages in [
        (explicit, explicit),
        (whole("größer 12", "🙂", "Q"), explicit | {"prompt": unusual}),
        (pair(), explicit | {"prompt": turns("Q")}),
        ({"chosen": f"{HUMAN} Yes", "rejected": f"{HUMAN} No"}, explicit),
    ]:
        prompt, *answers = by_trl(as_messages, tokenizer)
        found = conversations(ours(record, name, tmp_path).train)
        for (inputs, [targets]), ids in zip(found, answers, strict=True):
            assert inputs == prompt + ids
            # TRL also trains the line break after the end of the turn, which no model writes.
            assert targets == ids[:-1]


def test_a_template_that_only_joins_gives_the_ids_of_trl_for_plain_text(tmp_path):
    folder = chats.write_tokenizer(tmp_path / "tokenizer", "{{ bos_token }}" + PLAIN)
    record = pair("The sky is", " blue.", " the sea.")
    prompt, *answers = by_trl(record, transformers.AutoTokenizer.from_pretrained(folder))
    found = conversations(ours(record, folder, tmp_path).train)
    assert found == [(prompt + ids, [ids]) for ids in answers]


@pytest.mark.parametrize("path", FIRST_VERSIONS, ids=lambda path: path.stem)
def test_both_answers_follow_the_prompt_in_use_though_only_one_reasons(path, tmp_path):
    theirs = templates.write_tokenizer(tmp_path / "tokenizer", path.read_text())
    asked = turns("XASK1", "XSAY1", "XASK2")
    record = pair(asked, "<think>XTHINK2</think>XSAY2", "XSAY3")
    dataset = ours(record, tmp_path / "tokenizer", tmp_path)
    (prompt, chosen), (other, rejected) = templates.prompts_and_targets(dataset.train)
    options = {}
    if any("enable_thinking=true" in note for note in dataset.notes):
        options = {"enable_thinking": True, "thinking": True}
    in_use = templates.renderings(theirs, asked, add_generation_prompt=True, **options)
    assert prompt == other
    assert prompt in (theirs.encode(text, add_special_tokens=False) for text in in_use)
    for side, target in (("chosen", chosen), ("rejected", rejected)):
        assert templates.words(theirs.decode(target)) == templates.words(record[side])
        assert theirs.added_tokens_decoder[target[-1]].special
