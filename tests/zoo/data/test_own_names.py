"""A program's own task or family keeps a name that was free in version 0.1.0."""

import dataclasses
from unittest import mock

import pytest

from tests.zoo.data.chats import turns, write_chats
from zoo import data, models
from zoo.errors import UserError
from zoo.pretrained.huggingface import configs


@pytest.fixture(autouse=True)
def forget_what_is_registered():
    with mock.patch.dict(models.FAMILIES), mock.patch.dict(data.tasks._TASKS):
        yield


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_task_called_chat_reads_text_as_it_did(name, tmp_path):
    own = type("Own", (data.Text,), {"name": "chat"})
    data.register(own())
    source = str(write_chats(tmp_path / name, [{"text": "abcd" * 100}]))
    mine, usual = (data.load(data.DataConfig(source, task=x), 8) for x in ("chat", "text"))
    assert mine.fingerprint == usual.fingerprint
    with pytest.raises(UserError, match="exists"):
        data.register(own(is_default=True))

    chats = write_chats(tmp_path / "b.jsonl", [turns("a", "b"), turns("c", "d")])
    assert "segments" in next(data.load(data.DataConfig(str(chats)), 32).train_batches(1, 0, 0))


@pytest.mark.parametrize(("name", "model_type"), [("mistral", "own"), ("own", "mistral")])
def test_a_family_keeps_its_name_and_its_model_type(name, model_type):
    llama = models.FAMILIES["llama"]
    architecture = dataclasses.replace(llama.architectures[0], model_type=model_type)
    models.register(own := dataclasses.replace(llama, name=name, architectures=(architecture,)))
    assert (
        configs.read(configs.write(models.ModelConfig(family=name).completed(8, 8))).traits is own
    )
    for taken in (name, "llama"):
        with pytest.raises(UserError, match="exists"):
            models.register(dataclasses.replace(own, name=taken, activation="relu"))
