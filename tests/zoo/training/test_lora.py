"""LoRA and `freeze` in the trainer: what trains, what is saved, and what comes back."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import policies
import zoo
from tests.helpers import bits, exhaustive, relative_error
from tests.zoo import runs
from zoo import config, models
from zoo.checkpoints import store, workdir
from zoo.commands import main
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import bases, huggingface, origins
from zoo.pretrained.huggingface import reading
from zoo.training import frozen, init_from, loop

SHAPE = models.ModelConfig(family="llama", layers=2, width=32, heads=2, mlp_width=128)
KEYS = {"policy": "collage_qlora", "lora__rank": 2, "lora__targets": "q_proj,down"}
KEYS |= {"model__dropout": 0, "checkpoint__every": 2, "log_edq": False}
TOKENS = np.arange(8)[None]


def publish(folder, seed=0):
    shape, rng = SHAPE.completed(256, 16), np.random.default_rng(seed)
    drawn = {k: rng.normal(k.endswith("scale"), 0.1, s) for k, s in weights.shapes(shape).items()}
    folder.mkdir(exist_ok=True)
    huggingface.write(folder, shape, drawn, "bfloat16", {})


def train(root, name, **changes):
    return runs.train(root / name, root / "text.txt", init_from=root / "base", **KEYS | changes)


def trainer_of(root, **changes):
    values = runs.overrides(root / "text.txt", **{"init_from": root / "base"} | KEYS | changes)
    return loop.set_up(config.resolve("gpt_collage", values))[0]


def logits(model):
    return nnx.jit(lambda model: model(TOKENS))(model)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    publish(root / "base")
    runs.write_text(root / "text.txt")
    return root


@pytest.fixture(scope="module")
def tuned(root):
    assert train(root, "tuned") == 0
    return root / "tuned"


def test_a_stack_is_quantized_a_layer_at_a_time_to_the_same_bits(root, monkeypatch):
    trainer, sizes, read = trainer_of(root), [], reading._LazyWeight.__getitem__
    whole = huggingface.Published(str(root / "base")).weights()

    def spy(self, index):
        sizes.append((part := read(self, index)).shape)
        return part

    monkeypatch.setattr(reading._LazyWeight, "__getitem__", spy)
    found = init_from.first_weights(trainer)
    assert {shape[0] for shape in sizes if len(shape) == 3} == {1}
    assert bits(found) == bits(jax.jit(trainer.run.policy.freeze)(whole))
    assert trainer.memory.parameters - trainer.memory.frozen == 2 * 2 * (32 + 32 + 128 + 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora__targets": "qkv"}, "'qkv', which is none of these layers: blocks/attention/key"),
        ({"freeze": "embedding,norms"}, "freeze has 'norms'"),
        ({"freeze": "mlp"}, "matches the adapter blocks/mlp/down/lora/a"),
        ({"lora__rank": 0, "freeze": "*"}, "leaves nothing to train"),
    ],
)
def test_a_wrong_pattern_is_named(root, changes, message):
    with pytest.raises(UserError, match=message):
        trainer_of(root, **changes)


@pytest.mark.slow
def test_it_learns_and_the_frozen_weights_are_written_once(tuned):
    losses = [record["eval_loss"] for record in runs.records(tuned) if "eval_loss" in record]
    assert losses[-1] < losses[0] - 0.01
    folder = tuned / "checkpoints"
    assert sorted(path.name for path in folder.iterdir()) == ["2", "4", "frozen"]
    names = {name: (folder / name / "state/_METADATA").read_text() for name in ("4", "frozen")}
    assert "kernel" in names["frozen"] and "kernel" not in names["4"]


@pytest.mark.slow
def test_a_resume_is_exact_and_a_changed_base_is_refused(root, tuned, capsys):
    copy = shutil.copytree(tuned, root / "copy")
    shutil.rmtree(copy / "checkpoints/4")
    before = runs.snapshot(copy)
    publish(root / "base", seed=1)
    try:
        assert train(root, "copy") == 1 and "has changed since" in capsys.readouterr().err
        assert main(["export", f"--model={copy}", f"--output={root}/x", "--adapter"]) == 1
        assert "has changed since" in capsys.readouterr().err
    finally:
        publish(root / "base")
    assert train(root, "copy", lora__alpha=8) == 1 and "lora.alpha" in capsys.readouterr().err
    assert runs.snapshot(copy) == before
    assert train(root, "copy") == 0
    assert bits(runs.final_state(copy)) == bits(runs.final_state(tuned))
    assert all(path.read_bytes() == x for path, x in before.items() if x and "frozen" in path.parts)

    shutil.rmtree(copy / "checkpoints/frozen")
    with pytest.raises(UserError, match=r"frozen weights .* are missing or have changed"):
        zoo.from_pretrained(copy)
    assert main(["export", f"--model={copy}", f"--output={root}/x", "--adapter"]) == 0


@pytest.mark.slow
def test_init_from_goes_on_with_the_adapters_and_their_base(root, tuned):
    trainer = trainer_of(root, init_from=tuned, lora__alpha=4)
    found = trainer.held_weights(trainer.start(0, init_from.first_weights(trainer)))
    spec, state = origins.load(str(tuned))
    expected = {n: 4 * w if n.endswith("/b") else w for n, w in spec.held_weights(state).items()}
    assert bits(found) == bits(expected)
    assert frozen.base_of(trainer.run) == bases.of(str(root / "base"))


@pytest.mark.slow
def test_init_from_says_when_it_rounds_merged_adapters(root, tuned):
    trainer, said = trainer_of(root, init_from=tuned, policy="bf16", lora__rank=3), []
    found = init_from.first_weights(trainer, said.append)
    assert relative_error(found, origins.saved_weights(str(tuned))) < 1e-6
    assert "may undo a small fine-tune" in said[-1] and "lora.rank=2" in said[-1]
    assert frozen.base_of(trainer.run).name == str(tuned)


def test_a_base_is_found_from_any_folder(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    base = bases.of("base")
    publish(tmp_path / "base", seed=1)
    monkeypatch.chdir(tmp_path)
    assert base.name == str(root / "base") and not base.has_changed()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"targets": "query"}}, "set lora.rank"),
        ({"policy": {"overrides": {"mlp": {"frozen": "int8"}}}}, "no weight is held in int8"),
        ({"lora": {"rank": 2}, "optimizer": {"name": "muon"}}, "Adam trains them"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(changes, message):
    (warning,) = frozen.warnings(config.Run(init_from="base").updated(changes))
    assert message in warning


@pytest.mark.slow
def test_a_fine_tune_under_half_a_place_of_bfloat16_survives_loading(root):
    trainer = trainer_of(root, policy="collage_plus")
    state = trainer.start(0, init_from.first_weights(trainer))
    state["model/blocks/mlp/down/lora/b"] += 1e-4
    writer, run = store.Writer(workdir.absolute(root / "small"), keep=0), trainer.run
    writer.save(state, step=1, policy=run.policy.to_dict(), config=run.to_dict(), data={})
    writer.close()
    loaded = zoo.from_pretrained(root / "small", run.policy)
    assert bits(logits(loaded)) == bits(logits(trainer.objects(state)[0]))
    with pytest.raises(UserError, match="would round them away; load it under fp32"):
        zoo.from_pretrained(root / "small", run.policy, labels=["no", "yes"])


@pytest.mark.slow
def test_an_export_merges_the_adapters_into_the_weights_that_they_saw(root, tuned):
    held = zoo.from_pretrained(tuned)
    assert isinstance(held.blocks.mlp.up.kernel.get_value(), policies.FrozenArray)
    expected = logits(held)
    for dtype, limit in [("float32", 1e-5), ("bfloat16", 0.02)]:
        flags = [f"--model={tuned}", f"--output={root / dtype}", f"--dtype={dtype}"]
        assert main(["export", *flags]) == 0
        assert relative_error(logits(zoo.from_pretrained(root / dtype)), expected) < limit
    plain = huggingface.Published(str(root / "bfloat16")).weights()["blocks/mlp/up/kernel"]
    np.testing.assert_array_equal(plain, held.blocks.mlp.up.kernel[...].astype("bfloat16"))


@exhaustive
def test_freeze_keeps_its_weights_on_a_mesh_with_release(root):
    keys = {"policy": "collage_6byte", "lora__rank": 0, "freeze": "embed,attention"}
    assert train(root, "part", **keys, gradient_release=True, mesh__fsdp=2, mesh__data=1) == 0
    before, after = (origins.saved_weights(str(root / name)) for name in ("base", "part"))
    kept = {name for name in before if np.array_equal(before[name], after[name])}
    assert kept == {name for name in before if name.startswith(("embed/", "blocks/attention/"))}


@exhaustive
@pytest.mark.parametrize("changes", [{"mesh__fsdp": 2}, {"mesh__tensor": 2}, {"microbatches": 2}])
def test_a_mesh_or_microbatches_give_the_same_losses(root, tuned, changes):
    name = next(iter(changes))
    assert train(root, name, **changes, optimizer__name="adamw") == 0
    found, expected = ([r["loss"] for r in runs.records(x)[1:]] for x in (root / name, tuned))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_qlora_config_plans_llama_3_with_all_its_parameters(capsys):
    flags = ["--config=llama3_8b", "--config.policy=collage_qlora", "--config.lora.rank=16"]
    assert main(["plan", *flags, "--topology=h100:1", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    adapters = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18_432)
    assert plan["parameters"] == 8_030_261_248 + adapters
    wide = 2 * 128_256 * 4096 + 65 * 4096
    assert plan["bytes_per_device_by_role"]["frozen"] == 2 * wide + (8_030_261_248 - wide) * 17 / 32
