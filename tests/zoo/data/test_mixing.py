import collections
import itertools

import numpy as np
import pytest

from tests.zoo.data.helpers import load, write_tokenizer
from tests.zoo.data.rows import write
from zoo import commands, data
from zoo.errors import UserError
from zoo.models import ModelConfig

# With length 1, an example is known by its input. The last id of a file is only a target.
RANGES = {"a": range(1, 102), "b": range(150, 158), "c": range(200, 214)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, ids in RANGES.items():
        np.array(ids, "<u2").tofile(f"{name}.bin")
    return tmp_path


def inputs(dataset, count, start=0, seed=0):
    batches = itertools.islice(dataset.train_batches(10, seed, start), count // 10)
    return [int(x) for batch in batches for x in batch["inputs"][:, 0]]


def every_example(dataset):
    rows = np.arange(len(dataset.train))
    return dataset.train.batch(rows, np.zeros_like(rows), 0)


@pytest.mark.parametrize("weights", [(3, 1, 2), (1, 8, 1), (0.995, 0.004, 0.001)])
def test_sources_get_their_shares_and_all_their_examples_in_turn(weights, folder):
    mix = load("a.bin, b.bin,c.bin", 1, weights=list(weights), held_out=0)
    assert (len(mix.train), len(mix.held_out)) == (100 + 7 + 13, 0)
    epochs, rows = np.divmod(np.arange(120 * 25), 120)
    counts = collections.Counter(mix.train.batch(rows, epochs, 5)["inputs"][:, 0].tolist())
    for ids, weight in zip(RANGES.values(), weights, strict=True):
        own = [counts[x] for x in ids[:-1]]
        assert sum(own) == pytest.approx(120 * 25 * weight / sum(weights), abs=2)
        assert max(own) - min(own) <= 1


def test_a_mix_resumes_and_its_fingerprint_covers_the_shares(folder):
    mix, same, other = (
        load("a.bin,b.bin", 1, weights=w, held_out=0) for w in ("3,1", "0.3,0.1", "2,1")
    )
    assert inputs(mix, 160)[130:] == inputs(same, 30, start=130)
    assert inputs(mix, 20) != inputs(mix, 20, seed=1)
    assert mix.fingerprint == same.fingerprint != other.fingerprint
    assert mix.notes[1].startswith("b.bin: 25.0% of the mix; an epoch takes its 7 examples 3.82")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"held_out": 0.25}, [*range(77, 101), 156]), ({"held_out_source": "c.bin"}, range(200, 213))],
)
def test_each_held_out_example_counts_once(keys, expected, folder):
    mix = load("a.bin,b.bin", 1, weights="1,1", **keys)
    (batch,) = mix.eval_batches(32, 5)
    assert sorted(batch["inputs"][batch["weights"] > 0]) == list(expected)


def test_text_beside_conversations_is_one_segment(folder):
    write(folder / "chat.parquet", [{"prompt": "Hi", "completion": f"Hello {n}"} for n in range(9)])
    (folder / "plain.txt").write_text("z" * 1000)
    batch = every_example(load("plain.txt,chat.parquet", 200, weights="1,1", held_out=0))
    is_text = (batch["inputs"] == ord("z")).all(1)
    assert abs(is_text.sum() - (~is_text).sum()) <= 1
    assert (batch["segments"][is_text] == 1).all() and batch["weights"][is_text].all()
    rows = every_example(load("chat.parquet", 200, held_out=0))
    for name, array in batch.items():
        assert array.dtype == rows[name].dtype
        assert all(row in rows[name].tolist() for row in array[~is_text].tolist())


def test_a_prepared_folder_lends_its_tokenizer(folder):
    (folder / "a.txt").write_text("x y " * 20)
    for name, words in {"one": ["</s>", "x", "y"], "two": ["</s>", "y", "x"]}.items():
        tokenizer = write_tokenizer(folder / f"{name}-words", words)
        flags = ["--config.data.source=a.txt", f"--config.data.tokenizer={tokenizer}"]
        assert not commands.main(["prepare", *flags, f"--output={name}"])
    assert set(every_example(load("a.txt,one", 1, weights="1,1"))["inputs"].flat) == {1, 2}
    with pytest.raises(UserError, match="two was prepared with another tokenizer"):
        load("one,two", 1, weights="1,1")
    with pytest.raises(UserError, match=r"a\.txt and a\.bin can't be mixed: .* data\.tokenizer"):
        load("a.txt,a.bin", 1, ModelConfig(vocabulary=1000), weights="1,1")


def test_classes_are_numbered_alike(folder):
    for name in ("yz", "xyz", "wx"):
        write(
            folder / f"{name}.csv",
            [{"text": f"{x}{n}", "label": x} for x in name for n in range(30)],
        )
    keys = {"model": ModelConfig(family="bert"), "label_field": "label", "weights": "1,1"}
    mix = load("yz.csv,xyz.csv", 8, **keys)
    batch = every_example(mix)
    assert [mix.labels[n] for n in batch["targets"]] == list(map(chr, batch["inputs"][:, 1]))
    with pytest.raises(UserError, match="classes are w, x against x, y, z"):
        load("wx.csv,xyz.csv", 8, **keys)


def test_commas_part_sources_only_with_weights(folder):
    (folder / "a.bin").rename("a,b.bin")
    assert len(load("a,b.bin", 1, held_out=0).train) == 100
    with pytest.raises(UserError, match=r"To mix several, set data\.weights"):
        load("b.bin,c.bin")


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        ("a,b", "1", "a weight for each source"),
        ("a,", "1,1", "a weight for each source"),
        (["a", "b"], "", "give each a weight"),
        *[("a,b", f"1,{x}", "numbers above 0") for x in ("0", "-1", "nan", "inf", "x", "")],
    ],
)
def test_wrong_weights_are_named(source, weights, message):
    with pytest.raises(UserError, match=message):
        data.DataConfig(source=source, weights=weights)


@pytest.mark.parametrize("held_out", ["valid.jsonl", "valid.txt"])
def test_text_beside_conversations_may_hold_out_either(held_out, folder):
    write(folder / "chat.jsonl", [{"prompt": "Hi", "completion": f"Hello {n}"} for n in range(9)])
    write(folder / "valid.jsonl", [{"prompt": "Bye", "completion": "So long"}])
    (folder / "plain.txt").write_text("z" * 1000)
    (folder / "valid.txt").write_text("y" * 300)
    mix = load("plain.txt,chat.jsonl", 200, weights="1,1", held_out_source=held_out)
    all_trained = load("plain.txt,chat.jsonl", 200, weights="1,1", held_out=0)
    assert mix.train.fingerprint() == all_trained.train.fingerprint()
    alone = data.load(data.DataConfig(source=held_out, held_out=0), 200, whole=True)
    (found,), (expected,) = (each.eval_batches(1, 5) for each in (mix, alone))
    np.testing.assert_array_equal(found["inputs"], expected["inputs"])
