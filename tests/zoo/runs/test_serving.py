"""Runs that train through a served format, and the commands that use them."""

import contextlib
import io
import json
import math
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from policies.extend import serving
from tests.zoo import runs
from tests.zoo.models.test_long_rows import model_of
from zoo import config
from zoo.checkpoints import store, workdir
from zoo.commands import main
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import ModelConfig, rounding, weights
from zoo.runs import capacity, imitation, setup
from zoo.tasks.distillation import Distillation

KEYS = runs.CHEAPEST | {"model__mlp_width": 64, "checkpoint__every": 0}
KEYS |= {"model__max_length": 96}
# It computes in float32, so that two programs agree, and its high words differ from its weights.
PAIRS = {"param_dtype": "bfloat16", "optimizer": "plus"}
TUNED = KEYS | {"policy": json.dumps(PAIRS | {"frozen": "int8"}), "lora__rank": 2}
TUNED |= {"serving": "q4_0", "optimizer__learning_rate": 0.03}
Q8_0 = json.dumps({"serving": "q8_0"})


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


def said_by(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main([str(each) for each in argv]) == 0
    return said.getvalue()


def loss_of(model, *flags):
    said = said_by("evaluate", f"--model={model}", "--json", "--batches=2", *flags)
    return json.loads(said)["loss"]


@pytest.fixture(scope="module")
def tuned(text, wide):
    """A LoRA run through Q4_0, and what it printed."""
    folder = wide.parent / "tuned"
    return folder, said_by("train", *runs.flags(folder, text, **TUNED, init_from=wide))


@pytest.mark.slow
def test_evaluate_gives_the_model_that_the_run_measured_under_any_policy(tuned):
    logged = pytest.approx(runs.records(tuned[0])[-1]["eval_loss"], abs=2e-6)
    assert loss_of(tuned[0]) == logged
    assert loss_of(tuned[0], "--config.policy=fp32") == logged
    assert loss_of(tuned[0], "--serving=none") != logged


@pytest.mark.slow
def test_a_run_says_its_formats_and_what_it_gained(tuned, wide):
    folder, said = tuned
    assert "Serving: q4_0 and q8_0, on frozen weights in int8" in said
    line = re.search("Held-out loss: .*", said)[0]
    after, gain, rounded, net, source = map(float, re.findall(r"-?\d\.\d{4}\b", line))
    expected = runs.records(folder)[-1]["eval_loss"], loss_of(wide, "--serving=q4_0")
    # `evaluate` also holds the norms in bfloat16, as the file of such a model does.
    assert (after, rounded, source) == pytest.approx((*expected, loss_of(wide)), abs=1e-3)
    assert (gain, net) == pytest.approx((rounded - after, source - after), abs=2e-4)


@pytest.mark.slow
def test_the_starting_model_teaches_unrounded_on_the_students_own_weights(tuned, text, wide):
    keys = runs.overrides(text, **TUNED, init_from=wide, teacher="init")
    trainer, dataset = setup.set_up(config.resolve("gpt_collage", keys))
    adapters = trainer.memory.parameters - trainer.memory.frozen
    assert capacity.side_bytes(trainer) == {"teacher": 2 * adapters}

    held = runs.restored(tuned[0])
    base = {name: x[...] for name, x in held.spec.frozen_weights(held.state).items()}
    teacher = weights.into_model(trainer.run.model, jax.tree.map(np.float32, base))
    student = policies.Policy(serving="q4_0").apply(teacher)
    inputs = np.concatenate([batch["inputs"] for batch in dataset.eval_batches(4, 2)])
    theirs, ours = (jax.nn.log_softmax(logits_of(each, inputs)) for each in (teacher, student))
    kl = float((np.exp(theirs) * (theirs - ours)).sum(-1).mean())
    first = runs.records(tuned[0] / "imitation")[0]
    assert first["eval_loss"] == pytest.approx(kl, rel=1e-2) and kl > 1e-4


@pytest.mark.slow
def test_a_run_starts_where_its_imitation_ended_and_deletes_that(tuned, wide):
    folder, said = tuned
    *_, end = runs.records(folder / "imitation")
    assert end["step"] == 4 and not store.steps(workdir.absolute(folder / "imitation/checkpoints"))
    assert runs.records(folder)[0]["eval_loss"] == pytest.approx(
        end["eval_cross_entropy"], abs=2e-6
    )
    matrices = (x for name, x in runs.saved_weights(str(wide)).items() if x.shape[-2:] > (1, 32))
    size = np.median([np.sqrt(np.mean(x**2)) for x in matrices if x.ndim > 1])
    rate = float(re.search(r"imitation_rate=(\S+)", said)[1])
    assert rate == pytest.approx(8 * size / 1250, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"steps": 900}, 200),
        ({"serving": "q8_0"}, None),
        ({"imitation_steps": 0}, None),
        ({"init_from": "tuned"}, None),
        ({"init_from": "tuned", "serving": "nvfp4", "imitation_rate": 1e-3}, 4),
    ],
)
@pytest.mark.slow
def test_only_a_model_that_is_new_to_a_4_bit_format_imitates(keys, steps, tuned, text, tmp_path):
    keys = KEYS | {"serving": "q4_0"} | keys
    keys["init_from"] = tuned[0].parent / keys.get("init_from", "wide")
    trainer, _ = setup.set_up(config.resolve("gpt_collage", runs.overrides(text, **keys)))
    stage = imitation.trainer_for(trainer, workdir.absolute(tmp_path))
    assert (stage and stage.run.steps) == steps


def test_qlora_holds_its_base_in_int8_under_serving_unless_it_is_told_otherwise(tmp_path):
    def frozen(name="finetune_qlora", **keys):
        return config.resolve(str(name), keys).policy.frozen

    assert (frozen(), frozen(serving="q4_0")) == ("nf4", "int8")
    assert frozen(serving="q4_0", policy="collage_qlora") == "nf4"
    own = "from zoo import config\ndef get_config():\n  c = config.load('finetune_qlora')\n"
    for line, expected in [("", "int8"), ("c.policy = 'collage_qlora'", "nf4")]:
        (tmp_path / "own.py").write_text(f"{own}  c.serving = 'q4_0'\n  {line}\n  return c")
        assert frozen(tmp_path / "own.py") == expected


@nnx.jit
def logits_of(model, inputs):
    return model(inputs)


@pytest.mark.slow
def test_generation_rounds_once_to_the_weights_that_from_pretrained_gives(tuned):
    live, loaded = runs.restored(tuned[0]).model, zoo.from_pretrained(tuned[0])
    once, inputs = rounding.rounded_once(live), np.arange(8)[None]
    np.testing.assert_equal(*(jax.device_get(weights.parameters(x)) for x in (once, loaded)))
    np.testing.assert_allclose(logits_of(once, inputs), logits_of(live, inputs), atol=1e-5)
    name = "round_to_served"
    assert [name in str(jax.make_jaxpr(x)(inputs)) for x in (live, once)] == [True, False]
    assert zoo.generate(live, [[111]], 8, 0) == zoo.generate(loaded, [[111]], 8, 0)


@pytest.mark.slow
def test_a_resume_keeps_its_format(tuned, text, wide, capsys):
    assert runs.train(tuned[0], text, **TUNED | {"serving": "none"}, init_from=wide) == 1
    assert "with serving=q4_0 and can't resume with none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model__mlp_width": 48}, "down/kernel"),
        ({"model__family": "roberta"}, "no file could hold"),
        ({"policy": json.dumps({"overrides": {"mlp": {"serving": "int4"}}})}, "together"),
    ],
)
def test_what_no_file_can_hold_is_refused_before_training(keys, message, text, tmp_path, capsys):
    assert runs.train(tmp_path / "run", text, **KEYS | {"serving": "q4_0"} | keys) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_released_run_on_a_mesh_goes_on_if_its_imitation_has_no_room(
    text, wide, tmp_path, monkeypatch
):
    def check_inputs(trainer):
        if not trainer.run.label_weight:
            raise UserError("the teacher needs too much; use more devices")

    monkeypatch.setattr(capacity, "check_inputs", check_inputs)
    keys = KEYS | {"gradient_release": True, "mesh__fsdp": 2, "serving": "nvfp4", "init_from": wide}
    assert runs.train(tmp_path, text, **keys, imitation_steps=2) == 1
    said = said_by("train", *runs.flags(tmp_path, text, **keys))
    assert "is left out: the teacher needs too much\n" in said and "step 4 in nvfp4" in said
    assert loss_of(tmp_path) == pytest.approx(runs.records(tmp_path)[-1]["eval_loss"], abs=2e-6)


@pytest.mark.slow
def test_dpo_starts_at_ln_2_and_evaluate_has_the_same_reference(wide, tmp_path):
    pairs = ({"prompt": f"{n}?", "chosen": "of", "rejected": "low"} for n in range(200))
    (source := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    keys = KEYS | {"data__task": "preference", "seq_len": 96, "batch_size": 2, "serving": "q4_0"}
    keys |= {"policy": json.dumps(PAIRS), "optimizer__learning_rate": 0.01}
    assert runs.train(tmp_path / "run", source, **keys, init_from=wide) == 0
    start, *_, last = runs.records(tmp_path / "run")
    assert start["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["eval_margin"] > 0.01
    moved = (tmp_path / "run").rename(tmp_path / "moved")  # Its imitation is its reference.
    assert loss_of(moved) == pytest.approx(last["eval_loss"], abs=1e-5)


@pytest.mark.slow
def test_compare_leaves_out_a_teacher_that_only_some_runs_have(text, wide, tmp_path):
    variants = json.dumps({"served": {"serving": "q8_0", "teacher": "init"}})
    flags = runs.flags(tmp_path, text, **KEYS, init_from=wide, variants=variants)
    said_by("compare", *flags, "--policies=fp32,served")
    _, served = json.loads((tmp_path / "summary.json").read_text())
    theirs, ours = (runs.records(tmp_path / name / "seed0")[-1] for name in ("fp32", "served"))
    assert served["gap"] == pytest.approx(ours["eval_cross_entropy"] - theirs["eval_loss"])


def test_a_trainer_measures_the_rounded_model():
    layer, x = nnx.Linear(32, 4, use_bias=False, rngs=nnx.Rngs(0)), np.eye(32, dtype=np.float32)

    def loss(model, batch, key):
        return (model(batch) ** 2).mean()

    policy = policies.Policy(serving="q4_0")
    trainer = zoo.Trainer(layer, optax.sgd(1), policy=policy, loss=loss)
    assert trainer.step(x)["loss"] > trainer.evaluate([x])["loss"]
    rounded = serving.quantize(trainer.state["model/kernel"].T, "q4_0").dequantize()
    assert trainer.evaluate([x])["loss"] == pytest.approx(np.mean(np.square(rounded)), rel=1e-6)


def test_without_labels_the_divergence_counts_at_every_token_but_padding():
    shapes = (ModelConfig(layers=1, width=width, heads=2).completed(32, 6) for width in (8, 16))
    student, teacher = map(model_of, shapes)
    inputs, segments = np.arange(6)[None], np.array([[1, 1, 1, 1, 0, 0]])
    batch = {"inputs": inputs, "targets": inputs, "segments": segments}
    batch["weights"] = np.float32([[0, 0, 0, 1, 0, 0]])
    task = Distillation(teacher=teacher, kl_weight=1.0, label_weight=0.0)
    loss, _ = nnx.jit(lambda *models: task.loss(models[0], batch, None, models[1]))(
        student, teacher
    )
    theirs, ours = (jax.nn.log_softmax(logits_of(x, inputs[:, :4])) for x in (teacher, student))
    np.testing.assert_allclose(loss, (np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rtol=1e-3)
