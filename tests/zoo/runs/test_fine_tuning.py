"""Epochs, schedules, the best checkpoint, nothing held out, and the runs of earlier releases."""

import datetime
import json
import math

import numpy as np
import pytest

from tests.zoo import runs
from tests.zoo.data import chats
from zoo import config
from zoo.checkpoints import store, workdir
from zoo.commands import main
from zoo.config import Run, optimizers
from zoo.config.checkpoint import CheckpointConfig
from zoo.pretrained import origins
from zoo.runs import fitting, health, loop, resume
from zoo.runs.health import Health
from zoo.runs.setup import set_up
from zoo.runtime import terminal
from zoo.training.evaluation import Evaluated, Evaluator


def resolve(text, **changes):
    return config.resolve("gpt_collage", runs.overrides(text, **runs.CHEAPEST | changes))


@pytest.fixture(scope="module")
def setup(text):
    return set_up(resolve(text))


def train(setup, folder, dataset=None, **keys):
    """What the run says. All runs of a setup share its compiled programs."""
    out = terminal.console()
    with out.capture() as said:
        loop.train(setup[0].with_start(**keys), dataset or setup[1], str(folder), out)
    return said.get()


def saved(folder):
    return store.steps(workdir.absolute(folder / "checkpoints"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "cosine"}, [0, 0.5, 1, *(0.55 + 0.45 * np.cos(np.arange(1, 9) * np.pi / 8))]),
        ({"schedule": "linear"}, [0, 0.5, *np.linspace(1, 0.1, 9)]),
        ({"schedule": "linear", "decay_steps": 5}, [0, 0.5, 1, 0.7, 0.4, *[0.1] * 6]),
        ({"schedule": "constant"}, [0, 0.5, *[1] * 9]),
        ({"schedule": "constant", "warmup_steps": 0}, [1] * 11),
        ({"schedule": "constant", "warmup_fraction": 0.4}, [0, 0.25, 0.5, 0.75, *[1] * 7]),
        ({"schedule": "wsd", "decay_fraction": 0.3}, [0, 0.5, *[1] * 6, 0.7, 0.4, 0.1]),
    ],
)
def test_schedules(keys, expected):
    keys = optimizers.OptimizerConfig(**{"learning_rate": 1, "warmup_steps": 2, **keys})
    assert np.asarray(optimizers.schedule(keys, 10)(np.arange(11))) == pytest.approx(expected)
    assert optimizers.schedule_warnings(keys, 10) == []


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"warmup_fraction": 0.99}, "lower optimizer.warmup_fraction=0.99, or raise epochs=1"),
        ({"schedule": "linear", "warmup_steps": 5, "decay_steps": 5}, "right after the warm-up"),
        ({"schedule": "wsd", "warmup_steps": 8}, "no stable phase"),
    ],
)
def test_a_schedule_that_is_not_what_it_seems_gets_a_warning(keys, warning):
    (found,) = optimizers.schedule_warnings(optimizers.OptimizerConfig(**keys), 10, "epochs=1")
    assert warning in found


def test_what_is_set_later_wins():
    def file():
        return {"epochs": 3, "optimizer": {"warmup_fraction": 0.1}}

    flags = {"steps": "20", "optimizer.warmup_steps": "5"}
    changes = {"steps": 20, "optimizer": {"warmup_steps": 5}}
    for run in (config.override(file(), flags), Run.from_dict(file()).updated(changes)):
        assert (run.epochs, run.steps, run.optimizer.warmup(20)) == (0, 20, 5)
    assert config.override(file(), {"seed": "1"}).epochs == 3
    assert config.override({"steps": 5}, {"epochs": "0.5", "steps": "9"}).epochs == 0.5
    assert config.override({}, {"checkpoint.keep_best": "true"}).checkpoint.keep_best == 1


@pytest.mark.slow
def test_epochs_count_examples_through_resumes(text, setup, tmp_path, capsys):
    def run(examples, *flags, **changes):
        keys = {**runs.CHEAPEST, "epochs": examples / len(setup[1].train), **changes}
        status = main(["train", *runs.flags(tmp_path, text, **keys), *flags])
        return status, "".join(capsys.readouterr())

    assert "within 1-3" in run(10, "--profile_steps=2-4")[1] and saved(tmp_path) == []
    assert run(10)[0] == 0 and saved(tmp_path)[-1] == 3  # 12 examples, in batches of 4
    assert json.loads((tmp_path / "config.json").read_text())["steps"] == 3
    assert "Step 3 is saved" in run(10, batch_size=2)[1]
    assert "Step 5 is saved" in run(27, batch_size=8)[1]  # 15 more
    before = runs.snapshot(tmp_path)
    assert main(["train", f"--config={tmp_path}/config.json", f"--workdir={tmp_path}"]) == 0
    assert "Resuming from step 5\n" in capsys.readouterr().out
    assert "raise epochs" in run(10)[1] and runs.snapshot(tmp_path) == before


def test_the_best_checkpoints_outlive_newer_ones_and_resumes(setup, tmp_path, monkeypatch):
    losses = dict(enumerate([9.0, 5.0, 2.0, 3.0, math.nan, 4.0, 6.0, 2.5, 7.0, 8.0, 1.0, 6.0, 7.0]))
    monkeypatch.setattr(
        fitting,
        "held_out_figures",
        lambda trainer, _: {"eval_loss": losses[trainer.steps], "perplexity": 1.0},
    )
    keys = {"eval_every": 1, "checkpoint": CheckpointConfig(every=0, keep=1, keep_best=2)}
    said = train(setup, tmp_path, steps=6, **keys)
    assert saved(tmp_path) == [2, 3, 6] and f"2.0000, is --model={tmp_path}/checkpoints/2" in said
    assert origins.read(f"{tmp_path}/checkpoints/2").tokenizer == "bytes"
    assert "checkpoints/2" in train(setup, tmp_path, steps=6, **keys)  # with no step left
    train(setup, tmp_path, steps=9, **keys)
    assert saved(tmp_path) == [2, 7, 9]
    # A loss on other examples doesn't compete. Nor does a skipped step spoil the weights.
    found = {10: Health.SKIPPING}
    monkeypatch.setattr(
        health, "judge", lambda state, *_: found.get(int(state["step"]), Health.GOOD)
    )
    said = train(setup, tmp_path, steps=12, eval_batches=1, **keys)
    assert saved(tmp_path) == [2, 7, 10, 11, 12] and "checkpoints/10" in said


def test_with_nothing_held_out_nothing_is_evaluated(text, setup, tmp_path, monkeypatch):
    _, dataset = set_up(resolve(text, data__held_out=0))
    assert len(dataset.train) == text.stat().st_size // 16
    said = train(setup, tmp_path, dataset)
    assert "none held out" in said and "held-out" not in said and saved(tmp_path) == [2, 4]
    assert [r["step"] for r in runs.records(tmp_path) if "eval_loss" not in r] == [1, 2, 3, 4]
    # The first batch's loss says what counts as blown up.
    monkeypatch.setattr(Evaluator, "__call__", lambda *_: Evaluated({"loss": 100.0}, 1))
    said = train(setup, tmp_path, dataset, steps=7)
    assert "step 6 isn't saved" in said and "has lost" not in said
    assert "step 2 isn't saved" in train(setup, tmp_path / "new", dataset, steps=3)


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        ("train", {"data__held_out": 0, "checkpoint__keep_best": 1}, "keep_best=1 goes by"),
        ("compare", {"data__held_out": 0}, "nothing is held out"),
        ("train", {"epochs": -1}, "epochs=-1.0 must be at least 0"),
        ("train", {"optimizer__schedule": "linaer"}, "did you mean 'linear'"),
    ],
)
def test_bad_keys_are_refused(command, changes, message, text, tmp_path, capsys):
    flags = runs.flags(tmp_path / "run", text, **runs.CHEAPEST | changes)
    assert main([command, *flags, *["--policies=fp32"] * (command == "compare")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_resumed_run_keeps_the_shape_that_it_read(setup, tmp_path, monkeypatch):
    old = setup[0].run.updated({"init_from": "a/model"})
    monkeypatch.setattr(resume, "saved_run", lambda _: old)
    now = old.updated({"model": {"rotary_base": 5.0, "dropout": 0.5}})
    found = resume.with_saved_shape(now, Run().model, tmp_path).model
    assert (found.rotary_base, found.dropout) == (old.model.rotary_base, 0.5)
    assert resume.with_saved_shape(now, now.model, tmp_path) == now


def test_a_template_is_told_the_day_that_the_run_began(tmp_path, monkeypatch):
    tokenizer = chats.write_tokenizer(
        tmp_path / "t", "{{ strftime_now('%Y-%m-%d') }}" + chats.TEMPLATES["brackets"]
    )
    source = chats.write_chats(tmp_path / "a.jsonl", [chats.turns("a", x) for x in "bcd"])
    run = resolve(source, data__tokenizer=tokenizer, seq_len=32)
    trainer, today = set_up(run)
    assert trainer.run.data.date == str(datetime.date.today())
    began, then = set_up(run.updated({"data": {"date": "2025-01-31"}}))
    monkeypatch.setattr(resume, "saved_run", lambda _: began.run)
    assert set_up(run, str(tmp_path))[1].fingerprint == then.fingerprint != today.fingerprint
