"""What every kind of file with rows gives, and what is particular to Parquet and its folders."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.zoo.data.rows import KINDS, read, texts, write, write_parquet
from zoo.data import DataConfig
from zoo.data.readers import records, sources
from zoo.errors import UserError

ASKED, ANSWER = 'Say "hi",\ttwice', "hi\nhi"
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]
LAYOUTS = {
    "messages": ({"messages": MESSAGES}, {}),
    "ShareGPT": ({"id": 1, "conversations": SHAREGPT}, {}),
    "completion": ({"prompt": ASKED, "completion": ANSWER}, {}),
    "Alpaca": ({"instruction": ASKED, "input": "", "output": ANSWER}, {}),
    "named": ({"a": ANSWER, "q": ASKED}, {"prompt_field": "q", "completion_field": "a"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_conversations_come_from_each_kind_of_file(kind, layout, tmp_path):
    row, keys = LAYOUTS[layout]
    found = read(write(tmp_path / f"a.{kind}", [row] * 3), **keys)
    assert [record.conversation.messages for record in found] == [MESSAGES] * 3


@pytest.mark.parametrize("others", [{}, {"id": 7}])
@pytest.mark.parametrize("kind", KINDS)
def test_each_row_is_a_record_even_with_no_text(kind, others, tmp_path):
    rows = [{"text": text, **others} for text in ("", "a", None, "b", "")]
    assert texts(write(tmp_path / f"a.{kind}", rows)) == ["", "a", "", "b", ""]


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_past_the_limit_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 100)
    with pytest.raises(UserError, match=r"(line|row) \d: a record is over 100 characters"):
        read(write(tmp_path / f"a.{kind}", [{"text": x, "n": 1} for x in ("a", "a\n" * 51)]))


def test_parquet_labels_go_by_their_names(tmp_path):
    rows = [{"text": b"bytes", "label": label} for label in (1, 0, -1)]
    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}
    named = {"huggingface": json.dumps({"info": {"features": features}})}
    for metadata, labels in [(named, ["pos", "neg", ""]), (None, ["1", "0", "-1"])]:
        found = read(write_parquet(tmp_path / "a.parquet", rows, metadata), label_field="label")
        assert [(record.text, record.label) for record in found] == [("bytes", x) for x in labels]


def test_a_parquet_row_is_named_across_row_groups(tmp_path):
    rows = [{"messages": MESSAGES}] * 4 + [{"messages": MESSAGES[:1]}]
    with pytest.raises(UserError, match=r"a\.parquet, row 5: no assistant turn"):
        read(write(tmp_path / "a.parquet", rows))


def test_other_parquet_columns_are_not_read(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"image": b"picture", "text": "a"}])
    image = pyarrow.parquet.read_metadata(path).row_group(0).column(0)
    content = bytearray(path.read_bytes())
    content[4 : 4 + image.total_compressed_size] = b"\xff" * image.total_compressed_size
    path.write_bytes(content)
    assert texts(path) == ["a"]
    with pytest.raises(UserError, match="broken Parquet"):
        texts(path, text_field="image")


def test_damaged_parquet_is_refused_or_reads_the_same(tmp_path):
    rows = [{"text": f"Résumé {n}"} for n in range(20)]
    path = write_parquet(tmp_path / "a.parquet", rows, write_page_checksum=True)
    whole = path.read_bytes()
    damaged = [b"", whole[:-1], whole[:100], b"version https://git-lfs.github.com/spec/v1\n"]
    for place in np.arange(0, len(whole), 2):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    refused = 0
    for content in damaged:
        path.write_bytes(content)
        try:
            assert texts(path) == [row["text"] for row in rows]
        except UserError as error:
            refused += str(path) in str(error) and str(error).isprintable()
    assert refused > len(damaged) / 3


def read_folder(folder, **keys):
    tally = records.Tally()
    found = sources.read(DataConfig(source=str(folder), **keys), tally)
    return [record.text.strip() for record in found], tally.notes()


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet"])
def test_a_folder_from_the_hub_gives_one_split(name, tmp_path):
    for split in ("train", "test"):
        write_parquet(tmp_path / name.format(split), [{"text": split}])
    (tmp_path / "README.md").write_text("A card")
    (tmp_path / "dataset_infos.json").write_text('{"default": {}}')
    found, (note,) = read_folder(tmp_path)
    assert found == ["train"]
    assert "README.md" in note and name.format("test") in note
    assert read_folder(tmp_path, split="test")[0] == ["test"]
    assert read_folder(tmp_path / "**/*.parquet")[0] == ["test", "train"]
    with pytest.raises(UserError, match=r"set data\.split to one of test, train"):
        read_folder(tmp_path, split="validation")


def test_a_readme_is_data_among_texts_and_for_a_released_run(tmp_path):
    (tmp_path / "README.md").write_text("card")
    (tmp_path / "a.txt").write_text("a")
    assert read_folder(tmp_path)[0] == ["card", "a"]
    write(tmp_path / "b.jsonl", [{"text": "b"}])
    assert read_folder(tmp_path)[0] == ["a", "b"]
    assert read_folder(tmp_path, legacy=True)[0] == ["card", "a", "b"]


def test_a_test_file_that_is_trained_on_is_pointed_out(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / f"{split}.jsonl", [{"text": split}])
    found, (note,) = read_folder(tmp_path)
    assert found == ["test", "train"] and "test.jsonl is read too" in note
    notes = read_folder(tmp_path, held_out_source=str(tmp_path / "test.jsonl"))[1]
    assert not any("read too" in note for note in notes)
