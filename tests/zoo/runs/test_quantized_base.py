"""Runs that start from a published quantized model, or that have one as their teacher."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import policies
from policies.extend import is_frozen, is_published, paths
from tests.helpers import bits, flat
from tests.zoo import runs
from tests.zoo.pretrained import quantized_models
from zoo import config
from zoo.checkpoints import workdir
from zoo.commands import main
from zoo.errors import UserError
from zoo.models import lazy
from zoo.pretrained import loading, origins
from zoo.runs import inherited, init_from, teacher_loading
from zoo.runs.setup import set_up

KEYS = {"model__layers": 2, "model__dropout": 0, "log_edq": False, "steps": 2}
LORA = {"policy": "collage_qlora", "lora__rank": 2, "optimizer__learning_rate": 0.01}
UP = "blocks/mlp/up/kernel"


def run_of(text, **changes):
    return config.resolve("gpt_collage", runs.overrides(text, **KEYS | changes))


def trainer_of(text, **changes):
    return set_up(run_of(text, **changes))[0]


def logits(name):
    """Those of the model that `evaluate` and `sample` load."""
    model = loading.for_inference(str(name), policies.get("fp32"), may_round=False)
    return nnx.jit(lambda model: model(np.arange(8)[None]))(model)


@pytest.mark.slow
def test_lora_holds_saves_resumes_and_merges_the_published_bits(text, tmp_path, capsys):
    base, run = quantized_models.publish(tmp_path / "base", "gpt_oss_nvfp4"), tmp_path / "run"
    keys = KEYS | LORA | {"init_from": base, "data__tokenizer": "bytes"}
    keys |= {"mesh__tensor": 2}
    assert runs.train(run, text, **keys) == 0
    assert runs.train(run, text, **keys) == 0
    assert "Resuming from step 2" in capsys.readouterr().out

    source = origins.held_weights(str(base)).weights
    held = origins.held_weights(str(run), base=origins.OWN).weights
    for name, weight in source.items():
        assert is_published(held[name].like) == is_published(weight.like)
        if is_published(weight.like):
            assert bits(held[name].read(0)) == bits(weight.read(0))
    assert any(is_frozen(w.like) and w.like.format == "nf4" for w in held.values())

    assert main(["export", f"--model={run}", f"--output={tmp_path / 'merged'}"]) == 0
    merged, trained = runs.saved_weights(str(tmp_path / "merged")), runs.trained_weights(run)
    query = "blocks/attention/query/kernel"
    a, b = (trained[f"blocks/attention/query/lora/{side}"] for side in "ab")
    assert np.abs(b).max() > 1e-3
    wide = runs.saved_weights(str(base / "wide"))
    np.testing.assert_allclose(merged[query], wide[query] + 8 * a @ b, atol=1e-6)
    np.testing.assert_allclose(logits(run), logits(tmp_path / "merged"), atol=1e-5)


def test_a_run_records_the_formats_of_only_what_it_freezes(text, tmp_path):
    base = quantized_models.publish(tmp_path / "base", "fp8")
    run = inherited.with_model(run_of(text, init_from=base, **LORA))
    assert len(run.model.published_formats) == 7 and not run.quantized
    run = inherited.with_model(run_of(text, init_from=base, freeze="blocks/0/mlp/up"))
    assert run.model.published_formats == (f"{UP}=float8_e4m3fn/128/float32|-",)
    with pytest.raises(UserError, match="comes from init_from; leave it out"):
        run_of(text, model__published_formats="int4")


def test_full_fine_tuning_dithers_widened_int4_so_that_high_words_follow(text, tmp_path):
    base = quantized_models.publish(tmp_path / "base", "mixed")
    wide, trainer = runs.saved_weights(str(base / "wide")), trainer_of(text, init_from=base)
    assert not trainer.run.model.published_formats

    def attention(weights):
        return flat([weights[name] for name in sorted(weights) if "/attention/" in name])

    def first(**keys):
        return attention(lazy.read_all(init_from.first_weights(trainer.with_start(**keys))))

    exact, dithered = attention(wide), first()
    assert bits(first(init_dither=False)) == bits(exact)
    np.testing.assert_allclose(dithered, exact, rtol=2**-7)
    step = 2**-11 * exact  # This is about a tenth of a rounding cell.
    before, after = (x.astype(jax.numpy.bfloat16).astype("f4") for x in (dithered, dithered + step))
    assert ((after - before) * step).sum() / (step**2).sum() == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_a_quantized_teacher_keeps_its_bits(text, tmp_path):
    base = quantized_models.publish(tmp_path / "base", "gpt_oss")
    trainer, dataset = set_up(run_of(text, teacher=base, teacher_policy="collage_qlora"))
    with teacher_loading.loaded(trainer, dataset, workdir.absolute(tmp_path / "run"), print):
        held = paths.weights(trainer.objective.lent["teacher"])
    name = "blocks/mlp/experts/up/kernel"
    assert bits(held[name]) == bits(origins.held_weights(str(base)).weights[name].read(0))
    assert held["blocks/attention/query/kernel"].format == "nf4"


@pytest.mark.slow
def test_plan_counts_the_packed_bytes_from_the_config_alone(tmp_path, capsys):
    base = quantized_models.publish(tmp_path / "base", "gpt_oss")
    shutil.copy(base / "config.json", tmp_path)

    def frozen_bytes(name):
        keys = [f"--config.init_from={name}", "--config.seq_len=16", "--config.policy=bf16"]
        flags = ["--config=finetune_qlora", "--topology=v5e:2x2", "--json", "--nofind_microbatch"]
        assert main(["plan", *flags, *keys, "--config.mesh.fsdp=1"]) == 0
        return json.loads(capsys.readouterr().out)["bytes_per_device_by_role"]["frozen"]

    experts = 3 * 4 * 32 * 64
    assert frozen_bytes(base / "wide") - frozen_bytes(tmp_path) == experts * (4 - 17 / 32)
