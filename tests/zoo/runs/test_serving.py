"""Runs that train through a served format, and the commands that use them."""

import json

import pytest

import policies
from tests.zoo import runs
from zoo import config
from zoo.config import Run
from zoo.errors import UserError
from zoo.runs import capacity, setup

KEYS = runs.CHEAPEST | {"model__mlp_width": 64, "checkpoint__every": 0}
Q8_0 = json.dumps({"serving": "q8_0"})


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return runs.write_text(tmp_path_factory.mktemp("data") / "text.txt")


@pytest.fixture(scope="module")
def wide(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving") / "wide"
    assert runs.train(folder, text, **KEYS | {"steps": 30}) == 0
    return folder


def test_the_key_and_the_policys_field_are_one_setting():
    run = config.override({"policy": "bf16"}, {"serving": "q4_0"})
    assert run.policy == policies.get("bf16").replace(serving="q4_0")
    assert run.to_dict()["policy"] == "bf16" and Run.from_dict(run.to_dict()) == run
    assert run.variant("fp32").policy == policies.Policy(serving="q4_0")
    assert run.updated({"serving": ""}).policy == policies.get("bf16")
    # Whichever is given last wins.
    assert run.updated({"policy": Q8_0}).serving == "q8_0"
    assert config.override(run.to_dict(), {"policy": Q8_0}).serving == "q8_0"
    assert config.override({"policy": Q8_0}, {"serving": "fp8"}).policy.serving == "fp8"
    mixed = policies.Policy(serving="q4_0", overrides={"mlp": {"serving": "q8_0"}})
    assert Run(policy=mixed, serving="none").policy == policies.Policy()
    with pytest.raises(UserError, match="q4_0"):
        Run(serving="q4")


@pytest.mark.parametrize(
    "keys",
    [
        {"policy": "collage_plus", "lora__rank": 2, "serving": "q4_0"},
        {"policy": "collage_6byte", "gradient_release": True, "mesh__fsdp": 2, "serving": "nvfp4"},
    ],
)
def test_the_starting_model_teaches_unrounded(keys, text, wide, tmp_path):
    keys = KEYS | keys | {"init_from": wide, "teacher": "init"}
    trainer, _ = setup.set_up(config.resolve("gpt_collage", runs.overrides(text, **keys)))
    trained = trainer.memory.parameters - trainer.memory.frozen
    assert capacity.side_bytes(trainer)["teacher"] <= 2 * trained
    assert runs.train(tmp_path, text, **keys) == 0
    assert runs.records(tmp_path)[0]["eval_kl"] > 1e-4
