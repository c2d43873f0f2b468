"""A run that diverges keeps its good checkpoints, and recovers at a lower rate."""

import math
import shutil
import signal

import numpy as np
import pytest

from tests.zoo import runs
from zoo import config
from zoo.checkpoints import store, workdir
from zoo.config.run import CheckpointConfig
from zoo.runs import health, loop
from zoo.runs.health import Health
from zoo.runs.setup import set_up
from zoo.runtime import interrupts, terminal
from zoo.training import DivergedError
from zoo.training.evaluation import Evaluated

GOOD, SKIPPING, BLOWN_UP, DEAD = Health
# The rate rises slowly, so the run is good at first. Then the loss blows up, falls back to a
# uniform guess's as the norms overflow, and the steps are skipped.
DIVERGING = runs.CHEAPEST | {
    "steps": 300,
    "max_skipped": 8,
    "log_edq": False,
    "optimizer__learning_rate": 300,
    "optimizer__clip_norm": 0,
    "optimizer__warmup_steps": 400,
}
LOWER = DIVERGING | {"optimizer__learning_rate": 0.1, "steps": 60}


@pytest.fixture(scope="module")
def diverging(text):
    return set_up(config.resolve("gpt_collage", runs.overrides(text, **DIVERGING)))


@pytest.fixture(scope="module")
def steady(text):
    return set_up(config.resolve("gpt_collage", runs.overrides(text, **LOWER)))


def train(setup, folder, every=2, keep=1, **keys):
    """What the run says, its error included. All runs of a setup share its compiled programs."""
    trainer, dataset = setup
    trainer = trainer.with_start(checkpoint=CheckpointConfig(every, keep), **keys)
    out = terminal.console()
    with out.capture() as said:
        try:
            loop.train(trainer, dataset, str(folder), out)
        except DivergedError as error:
            out.print(f"error: {error}")
    return said.get()


def saved(folder):
    return store.steps(workdir.absolute(folder / "checkpoints"))


@pytest.mark.parametrize(
    ("loss", "first_loss", "in_a_row", "scale", "expected"),
    [
        (7.0, 5.5, 0, None, GOOD),
        (7.0, 0.1, 0, None, GOOD),  # a fine-tune's spike
        (900.0, 1000.0, 0, None, GOOD),  # a task with another loss
        (900.0, None, 0, None, GOOD),
        (900.0, 5.5, 0, None, BLOWN_UP),
        (math.nan, None, 0, None, BLOWN_UP),
        (3.0, 5.5, 2, None, SKIPPING),
        (3.0, 5.5, 12, 8.0, SKIPPING),
        (3.0, 5.5, 12, None, DEAD),
        (3.0, 5.5, 30, 2.0**-14, DEAD),
        (900.0, 5.5, 1, None, DEAD),
        (math.inf, None, 1, 8.0, DEAD),
    ],
)
def test_health(loss, first_loss, in_a_row, scale, expected, steady):
    trainer, dataset = steady
    fixed = trainer.with_start()
    fixed.evaluator = lambda *_: Evaluated({"loss": loss}, 1)
    state = {name: np.zeros(x.shape, x.dtype) for name, x in trainer.spec.shapes.items()}
    state["optimizer/skipped_in_a_row"] += in_a_row
    state |= {"optimizer/loss_scale/scale": scale} if scale else {}
    assert health.judge(state, fixed, dataset, first_loss) is expected
    state["model/final_norm/scale"][0] = -1e9
    assert health.judge(state, fixed, dataset, first_loss) is (DEAD if in_a_row else BLOWN_UP)


def test_a_scaled_weight_counts_by_its_scale(text):
    keys = runs.overrides(text, **LOWER | {"policy": "scalify_fp16_master"})
    trainer, dataset = set_up(config.resolve("gpt_collage", keys))
    trainer.evaluator = lambda *_: Evaluated({"loss": 3.0}, 1)
    state = {name: np.zeros(x.shape, x.dtype) for name, x in trainer.spec.shapes.items()}
    state["model/embed/embedding/data"] += 6e4
    assert health.judge(state, trainer, dataset, 5.5) is GOOD
    state["model/embed/embedding/scale"] += 2**20
    assert health.judge(state, trainer, dataset, 5.5) is BLOWN_UP


@pytest.mark.slow
@pytest.mark.parametrize(
    ("by_step", "stop", "kept", "said"),
    [
        ({4: SKIPPING, 6: BLOWN_UP, 8: BLOWN_UP}, None, [5, 8], "step 6 isn't saved"),
        ({8: SKIPPING}, None, [6, 8], "Step 8 is saved"),
        ({6: DEAD, 8: DEAD}, None, [4], "stopped at step 8"),
        ({3: SKIPPING}, 3, [2, 3], "Stopped and saved at step 3"),
        ({3: DEAD}, 3, [2], "Stopped without saving at step 3"),
    ],
)
def test_only_a_good_state_evicts(by_step, stop, kept, said, steady, tmp_path, monkeypatch):
    monkeypatch.setattr(health, "judge", lambda state, *_: by_step.get(int(state["step"]), GOOD))
    votes = (signal.SIGTERM * (step == stop) for step in range(1, 9))
    monkeypatch.setattr(interrupts.Vote, "__call__", lambda *_: next(votes))
    assert said in train(steady, tmp_path, steps=8) and saved(tmp_path) == kept


def has_recovered(folder):
    first, *_, last = runs.records(folder)
    return last["step"] == 60 and not last["skipped"] and last["eval_loss"] < first["eval_loss"]


@pytest.mark.slow
def test_a_diverged_run_keeps_its_good_checkpoint_and_recovers(diverging, steady, tmp_path):
    said = train(diverging, tmp_path)
    assert "step 6 isn't saved" in said and "lower optimizer.learning_rate" in said
    assert saved(tmp_path) == [4]
    assert "Resuming from step 4," in train(steady, tmp_path, every=0) and has_recovered(tmp_path)


@pytest.mark.slow
def test_a_blown_up_checkpoint_is_passed_over_only_with_new_settings(diverging, steady, tmp_path):
    assert "step 7 replaces no checkpoint" in train(diverging, tmp_path, steps=7)
    assert "Resuming from step 7," in train(diverging, tmp_path, steps=8, eval_batches=3)
    assert "Resuming from step 4," in train(steady, tmp_path, steps=8)


@pytest.mark.slow
def test_dead_checkpoints_are_passed_over_and_kept(diverging, steady, tmp_path, monkeypatch):
    some_good, none_good = tmp_path / "some", tmp_path / "none"
    with monkeypatch.context() as patch:  # as release 0.1, which saved any state
        patch.setattr(health, "judge", lambda *_: GOOD)
        assert "error: stopped" in train(diverging, some_good, every=4, keep=0)
    shutil.rmtree(shutil.copytree(some_good, none_good) / "checkpoints/4")
    newest, history = saved(some_good)[-1], (some_good / "metrics.jsonl").read_bytes()
    for folder, start in [(some_good, "Resuming from step 4,"), (none_good, "again from step 0")]:
        contents = set(runs.snapshot(folder / "checkpoints").values())
        said = train(steady, folder, every=0, keep=0)
        assert f"{newest} has diverged: steps are being skipped" in said
        assert "/8 has diverged: the loss or a weight has blown up" in said
        assert start in said and has_recovered(folder)
        assert contents <= set(runs.snapshot(folder / "checkpoints").values())
        assert (folder / f"checkpoints/{newest}.diverged/metrics.jsonl").read_bytes() == history
