"""A workdir at gs://, through the real clients and a fake bucket."""

import contextlib
import json

import pytest

from tests.zoo import fake_bucket, runs
from tests.zoo.commands_in_turn import Process
from tests.zoo.data.helpers import write_tokenizer

WORDS = ["[PAD]", "[MASK]", "[CLS]", "[SEP]", "pair", "of", "words", "high", "low."]


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(tmp_path):
    text, folder = runs.write_text(tmp_path / "text.txt"), f"gs://{fake_bucket.NAME}/run"
    tokenizer = write_tokenizer(tmp_path / "tokenizer", WORDS)
    changes = {**runs.CHEAPEST, "checkpoint__keep": 2, "data__tokenizer": tokenizer}
    changes["checkpoint__keep_best"] = 1

    def steps(name):
        return {key.split("/")[2] for key in objects if key.startswith(f"run/{name}/")} - {".keep"}

    def losses():
        records = map(json.loads, objects["run/metrics.jsonl"].splitlines())
        return [(record["step"], record.get("loss")) for record in records]

    with (
        fake_bucket.serving() as (objects, environment),
        contextlib.closing(Process(environment)) as process,
    ):
        objects["run/checkpoints/2/state/d/0"] = b"left by a killed save"
        command = ["train", *runs.flags(folder, text, steps=6, **changes)]
        command.append(f"--compilation_cache=gs://{fake_bucket.NAME}/cache")
        status, out = process.run(*command)
        assert status == 0, out
        unbroken = losses()
        assert [step for step, _ in unbroken] == list(range(7))
        assert steps("checkpoints") == {"4", "6"} and "run/.lock" not in objects
        assert any(key.startswith("cache/jit__step") for key in objects)
        assert any(b"eval_loss" in objects[key] for key in objects if "tfevents" in key)

        newest = [key for key in objects if key.startswith("run/checkpoints/6/state/")]
        objects[max(newest, key=lambda key: len(objects[key]))] = b"cut"
        status, out = process.run(*command)
        assert status == 0 and "6 is damaged" in out and "Resuming from step 4" in out, out
        assert steps("checkpoints") == {"4", "6", "6.damaged"} and losses() == unbroken
        assert f"is --model={folder}/checkpoints/6" in out

        status, out = process.run(
            "export", f"--model={folder}/checkpoints/6", f"--output={tmp_path}/out"
        )
        assert status == 0, out
    assert (
        list(json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["vocab"]) == WORDS
    )
