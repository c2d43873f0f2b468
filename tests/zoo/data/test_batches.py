import itertools
import json

import grain
import numpy as np
import pytest

from tests.zoo.data.helpers import documents, ids, load, write_tokenizer
from zoo.errors import UserError
from zoo.models import ModelConfig

BERT, ROBERTA = ModelConfig(family="bert"), ModelConfig(family="roberta")
PAD, MASK, START, END = 252, 253, 254, 255


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.fixture
def counting(tmp_path):
    """Ids that count up from 4, after the four marks."""
    words = ["[PAD]", "[MASK]", "[CLS]", "[SEP]", *map(str, range(4, 20_000))]
    (tmp_path / "a.txt").write_text(" ".join(words[4:]))
    return {"source": tmp_path / "a.txt", "tokenizer": write_tokenizer(tmp_path / "t", words)}


def test_the_last_tenth_of_a_single_file_is_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("0123456789" * 9 + "abcdefgh")
    found = load(tmp_path / "a.txt")
    assert bytes(ids(found.train)) == b"0123456789" * 9
    assert bytes(ids(found.held_out)) == b"abcdefgh\n\xff"
    (batch,) = found.eval_batches(3, 5)
    assert [bytes(row.tolist()) for row in batch["targets"][:2]] == [b"bcde", b"fgh\n"]
    assert batch["weights"].sum(1).tolist() == [4, 4, 0]


@pytest.mark.parametrize("count", [10, 1000])
def test_copies_of_a_document_never_land_on_both_sides(count, tmp_path):
    texts = [f"document {n:04}" for n in range(count)]
    found = load(write_lines(tmp_path / "a.jsonl", texts + texts[::-1]))
    train, held_out = documents(found.train), documents(found.held_out)
    assert not set(train) & set(held_out)
    assert sorted(train + held_out) == sorted(texts * 2)
    assert len(held_out) / (2 * count) == pytest.approx(0.1, abs=0.03)


def test_a_held_out_source_is_dropped_from_the_training_data(tmp_path):
    write_lines(tmp_path / "train.jsonl", ["first", "shared"])
    other = str(write_lines(tmp_path / "valid.jsonl", ["shared", "third"]))
    found = load(tmp_path, held_out_source=other)
    assert (documents(found.train), documents(found.held_out)) == (["first"], ["shared", "third"])
    with pytest.raises(UserError, match="in the held-out data too"):
        load(other, held_out_source=other)


@pytest.mark.parametrize("model", [ModelConfig(), BERT, ROBERTA], ids=lambda model: model.family)
def test_resuming_gives_the_batches_of_an_unbroken_run(model, tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(range(33, 127)) * 2)
    found = load(tmp_path / "a.txt", 9 if model.family == "gpt" else 11, model, held_out=0.5)
    unbroken = take(found.train_batches(2, 7, 0), 7)
    assert len(found.train) < 14  # so the batches cross into a second epoch
    np.testing.assert_equal(take(found.train_batches(2, 7, 6), 4), unbroken[3:])
    shares = take(found.train_batches(2, 7, 6, np.array([1])), 4)
    np.testing.assert_equal(shares, [{k: v[1:] for k, v in b.items()} for b in unbroken[3:]])
    epoch = next(found.train_batches(len(found.train), 7, 0))
    assert len({row.tobytes() for row in epoch["targets"]}) == len(found.train)


def test_the_order_is_grains_shuffle(counting):
    found = load(length=100, **counting)
    order = grain.MapDataset.range(len(found.train)).shuffle(3).repeat()[5:505]
    firsts = [batch["inputs"][:, 0] for batch in take(found.train_batches(4, 3, 5), 125)]
    assert np.concatenate(firsts).tolist() == [4 + 100 * row for row in order]


def test_masking_follows_berts_recipe(counting):
    found = load(length=102, model=ROBERTA, **counting)
    batch = next(found.train_batches(1000, 0, 0))
    inputs, targets, chosen = batch["inputs"], batch["targets"], batch["weights"] == 1
    assert (targets[:, 0] == 2).all() and (targets[:, -1] == 3).all()
    assert (chosen.sum(1) == 15).all() and not chosen[:, [0, -1]].any()
    np.testing.assert_array_equal(inputs[~chosen], targets[~chosen])
    assert np.mean(inputs[chosen] == 1) == pytest.approx(0.8, abs=0.02)
    assert np.mean(inputs[chosen] == targets[chosen]) == pytest.approx(0.1, abs=0.02)
    assert not np.isin(inputs[chosen], [0, 2, 3]).any() and inputs.max() < 20_000


@pytest.mark.parametrize(
    ("model", "same"), [(BERT, True), (ROBERTA, False)], ids=["bert", "roberta"]
)
def test_only_roberta_masks_anew_in_each_epoch(model, same, counting):
    found = load(length=102, model=model, **counting)
    epochs = take(found.train_batches(len(found.train), 0, 0), 2)
    first, second = ({row.tobytes() for row in epoch["inputs"]} for epoch in epochs)
    assert len(first & second) == (len(first) if same else 0)


def test_next_sentence_labels_say_whether_the_second_part_follows(counting):
    batch = next(load(length=12, model=BERT, **counting).train_batches(400, 0, 0))
    rows = zip(batch["targets"].tolist(), batch["segments"], batch["next_sentence"], strict=True)
    for row, segments, label in rows:
        cut = row.index(3)
        assert segments.tolist() == [0] * (cut + 1) + [1] * (11 - cut)
        assert label == (row[cut + 1] != row[cut - 1] + 1)
    assert batch["next_sentence"].mean() == pytest.approx(0.5, abs=0.1)


def labelled(tmp_path, rows, model=BERT, length=8, **keys):
    (tmp_path / "train.csv").write_text("text;other;Label\n" + rows)
    (tmp_path / "valid.csv").write_text("text;other;label\nzz;z;" + rows.split(";")[-1])
    keys.update(label_field="label", held_out_source=str(tmp_path / "valid.csv"))
    found = load(tmp_path / "train.csv", length, model, **keys)
    return found, found.train.batch(np.arange(len(found.train)), None, 0)


def test_labelled_pairs_are_padded_and_cut(tmp_path):
    found, batch = labelled(tmp_path, "a;b;1E+01\ncdefgh;ij;2.0\n", pair_field="other")
    assert found.labels == ("2", "10") and batch["targets"].tolist() == [1, 0]
    assert found.notes == ("Texts cut to seq_len=8: 1", "2 classes: 2 (1), 10 (1)")
    assert batch["inputs"].tolist() == [
        [START, *b"a", END, *b"b", END, PAD, PAD, PAD],
        [START, *b"cde", END, *b"ij", END],
    ]
    assert batch["mask"].sum(1).tolist() == [5, 8]
    assert batch["segments"][0].tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
    _, batch = labelled(tmp_path, "a;b;x\nc;d;y\n", ROBERTA, pair_field="other")
    assert batch["inputs"][0, :6].tolist() == [START, *b"a", END, END, *b"b", END]
    assert not batch["segments"].any()


@pytest.mark.parametrize("rows", ["a;;good\nb;;bad\n", "a;;0\nb;;1\n"])
def test_a_classifier_keeps_its_own_order_of_labels(rows, tmp_path):
    found, batch = labelled(tmp_path, rows, ModelConfig(family="bert", labels=("GOOD", "BAD")))
    assert found.labels == ("GOOD", "BAD") and batch["targets"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a;;\nb;;x\n", r"train\.csv, line 2: no label"),
        ("a;;1\nb;;NaN\n", "line 2: the label 'NaN' stands for a missing value"),
        ("a;;Yes\nb;;yes\n", "line 2: the label 'Yes' was 'yes'"),
        ("a;;yes.\nb;;yes\n", "line 2: the label 'yes.' was 'yes'"),
        ("a;;0.25\nb;;1\n", "line 2: the label 0.25 is no class"),
        ("a;;x\nb;;x\n", "every record has the label 'x'"),
    ],
)
def test_doubtful_labels_are_refused(rows, message, tmp_path):
    with pytest.raises(UserError, match=message):
        labelled(tmp_path, rows)
