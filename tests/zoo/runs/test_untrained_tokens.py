"""LoRA on a base model whose special tokens share one untrained row."""

import math

import numpy as np
import pytest

import policies
from tests.helpers import bits, relative_error
from tests.zoo import publishing, runs
from tests.zoo.data import chats
from zoo import config, models
from zoo.commands import main
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import lora, weights
from zoo.pretrained import origins
from zoo.runs import init_from
from zoo.runs.setup import set_up

TURN, END = chats.SPECIAL.index("<|turn|>"), chats.SPECIAL.index("<|end|>")
TWINS = [TURN, END, *range(200, 205)]
KEYS = {"policy": "fp32", "lora__rank": 4, "lora__targets": "mlp", "data__task": "chat"}
KEYS |= {"model__layers": 1, "model__dropout": 0, "seq_len": 64, "log_edq": False, "steps": 60}
KEYS |= {"optimizer__learning_rate": 0.02, "optimizer__weight_decay": 0, "data__held_out": 0.2}
INT8_THROUGHOUT = policies.get("collage_qlora").replace(
    frozen="int8", overrides={"embed": {"frozen": "int8"}}
)


def write_base(root, tied_head=True, twins=TWINS):
    tokenizer = tokenizers.load(chats.write_tokenizer(root / "base", "headers"))
    shape = models.ModelConfig(family="llama", layers=1, width=32, heads=2, tied_head=tied_head)
    shape, rng = shape.completed(tokenizer.vocabulary, 64), np.random.default_rng(0)
    drawn = {k: rng.normal(k.endswith("scale"), 0.3, s) for k, s in weights.shapes(shape).items()}
    for name in lora.token_tables(shape):
        table = lora.by_token(name, drawn[name])
        table[twins] = table[END] + rng.normal(0, 0.001, (len(twins), 32))
    publishing.write(root / "base", shape, drawn, "bfloat16", {})
    chats.write_chats(root / "chats.jsonl", [chats.turns(f"{n}?", "A") for n in range(100)])


def train(root, name, **changes):
    keys = {"init_from": root / "base"} | KEYS | changes
    return runs.train(root / name, root / "chats.jsonl", **keys)


def trainer_of(root, folder="", **changes):
    values = runs.overrides(root / "chats.jsonl", **{"init_from": root / "base"} | KEYS | changes)
    return set_up(config.resolve("gpt_collage", values), str(folder))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied_head", "policy"),
    [(False, "collage_qlora"), (True, "int8")],
)
def test_it_learns_to_stop_and_its_export_does_too(tied_head, policy, tmp_path, capsys):
    write_base(tmp_path, tied_head)
    assert (
        train(tmp_path, "run", policy=INT8_THROUGHOUT.to_json() if policy == "int8" else policy)
        == 0
    )
    assert "these tokens train: <|turn|>, <|end|>" in capsys.readouterr().out
    assert main(["export", f"--model={tmp_path}/run", f"--output={tmp_path}/out"]) == 0
    flags = [f"--config.data.source={tmp_path}/chats.jsonl", "--config.seq_len=64"]
    assert main(["evaluate", f"--model={tmp_path}/out", *flags]) == 0
    loss = float(capsys.readouterr().out.partition("  loss: ")[2].split()[0])
    # One target in two is the end, so a chance of 1 in 7 for it would cost ten times this.
    assert loss < math.log(7) / 20


def test_only_untrained_tokens_that_the_data_uses_get_rows(tmp_path):
    write_base(tmp_path)
    assert trainer_of(tmp_path).run.lora.tokens == (TURN, END)
    assert trainer_of(tmp_path, lora__tokens="").run.lora.token_ids == ()
    assert trainer_of(tmp_path, freeze="embed").run.lora.token_ids == ()
    write_base(tmp_path, twins=[])
    assert not any("rows" in name for name in trainer_of(tmp_path).spec.shapes)


@pytest.mark.parametrize(
    ("tokens", "message"), [("<|end|>", "list of token ids"), ("3,999", "below the vocabulary")]
)
def test_wrong_tokens_are_named(tokens, message, tmp_path):
    write_base(tmp_path)
    with pytest.raises(UserError, match=message):
        trainer_of(tmp_path, lora__tokens=tokens)


@pytest.mark.slow
def test_a_resume_keeps_its_tokens_and_init_from_carries_their_rows(tmp_path):
    write_base(tmp_path)
    assert train(tmp_path, "run", steps=2, lora__tokens=END) == 0
    assert trainer_of(tmp_path, tmp_path / "run").run.lora.tokens == (END,)
    trainer = trainer_of(tmp_path, init_from=tmp_path / "run", lora__tokens=TURN, lora__alpha=3)
    assert trainer.run.lora.tokens == (TURN, END)
    found = trainer.weights(trainer.start(0, init_from.first_weights(trainer)))
    expected, base = (runs.saved_weights(str(tmp_path / name)) for name in ("run", "base"))
    assert relative_error(found, expected) < 1e-6
    assert bits(found["embed/embedding"]) == bits(expected["embed/embedding"])
    moved = (found["embed/embedding"] != base["embed/embedding"]).any(axis=1)
    assert np.flatnonzero(moved).tolist() == [END]


def test_a_run_of_an_earlier_release_resumes_without_rows(tmp_path):
    write_base(tmp_path)
    (earlier,) = (runs.ROOT / "tests/zoo/checkpoint_formats/version2").glob("*qlora*")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(origins.locate(str(earlier)).parent)
    assert trainer_of(tmp_path, tmp_path / "run").run.lora.token_ids == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"policy": "collage_6byte", "gradient_release": True},
        {"policy": "bf16", "optimizer__name": "collage_adamw"},
    ],
)
def test_the_rows_move_quickly_at_a_rate_that_suits_the_adapters(changes, tmp_path):
    write_base(tmp_path)
    keys = {"optimizer__learning_rate": 2e-4, "optimizer__warmup_steps": 0}
    assert train(tmp_path, "run", steps=1, **keys | changes) == 0
    trained = runs.trained_weights(tmp_path / "run")
    # Adam's first step has the size of its rate.
    rate = 2e-4 if "optimizer__name" in changes else 5 / 32  # collage_adamw has only one rate
    assert np.abs(trained["embed/lora/rows"]).max() == pytest.approx(rate, rel=0.05)
    assert np.abs(trained["blocks/mlp/up/lora/b"]).max() == pytest.approx(2e-4, rel=0.05)
