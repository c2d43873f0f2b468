"""DPO through `zoo.Trainer`."""

import math

import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import mostly_slow
from tests.zoo.runs import ROOT
from zoo import data
from zoo.errors import UserError
from zoo.models import losses
from zoo.tasks.preference import log_probabilities

REFERENCES = ROOT / "tests/zoo/models/reference"


def packed(rows, vocabulary, seed=0):
    """Rows of 24 tokens, with two pairs and with one in turn. A chosen answer has 2 tokens."""
    rng = np.random.default_rng(seed)
    inputs, targets, segments = np.zeros((3, rows, 24), np.int32)
    weights = np.zeros((rows, 24), np.float32)
    for row in range(rows):
        at = 0
        for pair in range(2 - row % 2):
            prompt = rng.integers(1, vocabulary, 3)
            for side, count in enumerate((2, 3 + row % 2), 1):
                ids = np.concatenate([prompt, rng.integers(1, vocabulary, count)])
                own = np.s_[row, at : (at := at + len(ids) - 1)]
                inputs[own], targets[own], segments[own] = ids[:-1], ids[1:], 2 * pair + side
                weights[row, at - count : at] = 1
    return {"inputs": inputs, "targets": targets, "weights": weights, "segments": segments}


def trainer_of(family="llama", **settings):
    model = zoo.from_pretrained(REFERENCES / family)
    settings = {"loss": data.Preference()} | settings
    return zoo.Trainer(model, optax.sgd(0.1), **settings), model.config.vocabulary


ROWS = {
    "collage_plus": ("llama", {"gradient_release": True, "mesh": {"fsdp": 2}}),
    "collage_fp8": ("llama", {"microbatches": 2}),  # A microbatch's rows share their scales.
    "stochastic": ("qwen3_moe", {}),
}


@pytest.mark.parametrize("policy", mostly_slow(ROWS, "collage_plus"))
def test_the_first_loss_is_ln_2_and_the_margin_then_grows(policy):
    family, settings = ROWS[policy]
    trainer, vocabulary = trainer_of(family, policy=policy, **settings)
    (batch,) = trainer.with_reference([packed(4, vocabulary)])
    parts = np.split(np.arange(4), settings.get("microbatches", 1))
    before = trainer.evaluate({name: x[rows] for name, x in batch.items()} for rows in parts)
    assert before["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert trainer.step(batch)["loss"] == pytest.approx(math.log(2), abs=1e-5)
    last = trainer.fit([batch] * 3)
    assert last["chosen_reward"] > 0 > last["rejected_reward"] and last["accuracy"] == 1
    with pytest.raises(UserError, match="before the first step"):
        trainer.with_reference([batch])


def test_sums_are_each_answers_own_and_pairs_weigh_alike(monkeypatch):
    monkeypatch.setattr(losses, "MOST_LOGITS", 2**10)  # The head runs in blocks.
    model, task = zoo.from_pretrained(REFERENCES / "llama"), data.Preference()
    batch = packed(3, model.config.vocabulary)
    batch["weights"][2] = 0  # as in a row that pads an evaluation
    with pytest.raises(UserError, match="with_reference"):
        task.loss(model, batch)
    logits = jax.jit(lambda: model(batch["inputs"], segments=batch["segments"]))()
    by_target = np.take_along_axis(jax.nn.log_softmax(logits), batch["targets"][..., None], -1)
    by_target = by_target[..., 0] * batch["weights"]
    sides = [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 2)]
    sums = np.reshape([by_target[r][batch["segments"][r] == s].sum() for r, s in sides], (3, 2))

    batch["reference"] = np.zeros((3, 12, 2), np.float32)
    both = jax.jit(lambda: (log_probabilities(model, batch)[0], task.loss(model, batch)[0]))
    found, loss = both()
    np.testing.assert_allclose(np.asarray(found)[[0, 0, 1], [0, 1, 0]], sums, rtol=1e-5)
    assert task.weight(batch) == 3
    assert loss == pytest.approx(np.logaddexp(0, 0.1 * (sums[:, 1] - sums[:, 0])).mean(), rel=1e-5)
