"""LoRA and `freeze` in the trainer: what trains, what is saved, and what comes back."""

import json
import re
import shutil
import types

import jax
import numpy as np
import pytest
from flax import nnx

import policies
import zoo
from tests.helpers import bits, relative_error
from tests.zoo import publishing, runs
from zoo import config, models
from zoo.checkpoints import workdir
from zoo.checkpoints.writer import Writer
from zoo.commands import main, options
from zoo.errors import UserError
from zoo.models import lazy, weights
from zoo.pretrained import bases, huggingface
from zoo.runs import frozen, init_from, verdict
from zoo.runs.job import Job
from zoo.runs.planning.topology import Topology
from zoo.runs.setup import set_up
from zoo.runtime import memory

SHAPE = models.ModelConfig(family="llama", layers=2, width=32, heads=2, mlp_width=128)
KEYS = {"policy": "collage_qlora", "lora__rank": 2, "lora__targets": "q_proj,down"}
KEYS |= {"model__dropout": 0, "checkpoint__every": 2, "log_edq": False}
UP, DOWN = "blocks/mlp/up/kernel", "blocks/mlp/down/kernel"
TOKENS = np.arange(8)[None]


def publish(folder, seed=0, vocabulary=256):
    shape, rng = SHAPE.completed(vocabulary, 16), np.random.default_rng(seed)
    drawn = {k: rng.normal(k.endswith("scale"), 0.1, s) for k, s in weights.shapes(shape).items()}
    folder.mkdir(exist_ok=True)
    publishing.write(folder, shape, drawn, "bfloat16", {})


def train(root, name, **changes):
    return runs.train(root / name, root / "text.txt", init_from=root / "base", **KEYS | changes)


def trainer_of(root, **changes):
    values = runs.overrides(root / "text.txt", **{"init_from": root / "base"} | KEYS | changes)
    return set_up(config.resolve("gpt_collage", values))[0]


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


@pytest.fixture(scope="module")
def small(root):
    """A trainer and a state whose adapter adds far less than half a place of bfloat16."""
    trainer = trainer_of(root, policy="collage_plus")
    state = trainer.start(0, init_from.first_weights(trainer))
    state["model/blocks/mlp/down/lora/b"] += 1e-4
    writer, run = Writer(workdir.absolute(root / "small"), keep=0), trainer.run
    writer.save(state, step=1, policy=run.policy.to_dict(), config=run.to_dict(), data={})
    writer.close()
    exported(root / "small", root / "small_export")
    return trainer, state


def exported(model, output, *flags):
    assert main(["export", f"--model={model}", f"--output={output}", *flags]) == 0
    return runs.saved_weights(str(output))


def merged_by_hand(root, run):
    found, trained = runs.saved_weights(str(root / "base")), runs.trained_weights(run)
    for layer in ("blocks/attention/query", "blocks/mlp/down"):
        found[f"{layer}/kernel"] += 8 * np.matmul(*(trained[f"{layer}/lora/{x}"] for x in "ab"))
    return found


def share_kept(root, small, kernel):
    """How much of the small adapter is in `kernel`, where rounding to nearest would leave none."""
    base = runs.saved_weights(str(root / "base"))[DOWN]
    exact = np.asarray(small[0].weights(small[1])[DOWN])
    lost = exact.astype("bfloat16") == base
    learned, found = (exact - base)[lost], (np.asarray(kernel, "f4") - base)[lost]
    return found @ learned / (learned @ learned)


def test_a_stack_is_quantized_a_layer_at_a_time_to_the_same_bits(root):
    trainer, whole = trainer_of(root), huggingface.Published(str(root / "base")).weights()
    found = trainer.spec.frozen_weights(trainer.start(0, init_from.first_weights(trainer)))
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
def test_adapters_train_where_scales_propagate(root):
    assert train(root, "scaled", policy="collage_scalify") == 0
    losses = [r["eval_loss"] for r in runs.records(root / "scaled") if "eval_loss" in r]
    assert losses[-1] < losses[0] - 0.01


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
        zoo.from_pretrained(copy, "collage_qlora")
    assert main(["export", f"--model={copy}", f"--output={root}/x", "--adapter"]) == 0


@pytest.mark.slow
def test_init_from_goes_on_with_the_adapters_and_their_base(root, tuned):
    trainer = trainer_of(root, init_from=tuned, lora__alpha=4)
    found = trainer.spec.held_weights(trainer.start(0, init_from.first_weights(trainer)))
    saved = runs.restored(tuned)
    held = lazy.read_all(saved.spec.held_weights(saved.state))
    expected = {n: 4 * w if n.endswith("/b") else w for n, w in held.items()}
    assert bits(lazy.read_all(found)) == bits(expected)
    assert frozen.base_of(trainer.run) == bases.identify(str(root / "base"))


@pytest.mark.slow
def test_init_from_merges_adapters_onto_the_published_weights(root, tuned):
    trainer = trainer_of(root, init_from=tuned, policy="fp32", lora__rank=3)
    found = lazy.read_all(init_from.first_weights(trainer))
    assert relative_error(found, merged_by_hand(root, tuned)) < 1e-6
    assert frozen.base_of(trainer.run).find() == f"{tuned}/checkpoints/4"


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"lora__rank": 0, "policy": "collage_plus"}, {"lora__rank": 3, "policy": "bf16"}]
)
@pytest.mark.parametrize("source", ["small", "small_export"])
def test_a_small_fine_tune_survives_a_start_in_bfloat16(root, small, source, changes):
    trainer = trainer_of(root, init_from=root / source, **changes)
    state = trainer.start(0, init_from.first_weights(trainer))
    assert share_kept(root, small, state[f"model/{DOWN}"]) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["small", "small_export"])
def test_a_small_fine_tune_survives_an_export_in_bfloat16(root, small, source, tmp_path):
    assert (
        main(["export", f"--model={root / source}", f"--output={tmp_path}", "--dtype=bfloat16"])
        == 0
    )
    found = runs.saved_weights(str(tmp_path))[DOWN]
    assert share_kept(root, small, found) == pytest.approx(1, abs=0.15)


def test_a_text_is_not_read_as_bytes_for_a_model_with_other_tokens(root, tmp_path, capsys):
    publish(tmp_path / "base", vocabulary=300)
    keys = KEYS | {"init_from": tmp_path / "base"}
    assert runs.train(tmp_path / "run", root / "text.txt", **keys) == 1
    assert "name its own with data.tokenizer" in capsys.readouterr().err
    np.arange(300, dtype="<u2").tofile(ids := tmp_path / "ids.bin")
    trainer, dataset = set_up(config.resolve("gpt_collage", runs.overrides(ids, **keys)))
    init_from.check_tokenizer(trainer.run, dataset)  # ready-made ids need none


def test_a_base_is_found_from_any_folder(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    base = bases.identify("base")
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
    (warning,) = frozen.notes(config.Run(init_from="base").updated(changes), None)
    assert message in warning


@pytest.mark.slow
def test_a_fine_tune_under_half_a_place_of_bfloat16_survives_loading(root, small):
    trainer, state = small
    run = trainer.run
    loaded = zoo.from_pretrained(root / "small", run.policy)
    assert bits(logits(loaded)) == bits(logits(trainer.spec.objects(state)[0]))
    with pytest.raises(UserError, match="would round them away; load it under fp32"):
        zoo.from_pretrained(root / "small", run.policy, labels=["no", "yes"])


@pytest.mark.slow
def test_an_export_merges_the_adapters_onto_the_published_weights(root, tuned, tmp_path):
    expected = merged_by_hand(root, tuned)
    for dtype, limit in [("float32", 1e-6), ("bfloat16", 0.005)]:
        assert (
            relative_error(exported(tuned, tmp_path / dtype, f"--dtype={dtype}"), expected) < limit
        )
    assert bits(logits(zoo.from_pretrained(tuned))) == bits(
        logits(zoo.from_pretrained(tmp_path / "float32"))
    )
    apart = zoo.from_pretrained(tuned, "bf16").blocks.mlp.down
    np.testing.assert_array_equal(apart.kernel[...], runs.saved_weights(str(root / "base"))[DOWN])


@pytest.mark.slow
def test_the_quantized_weights_are_there_if_asked_for_or_if_no_others_fit(
    tuned, tmp_path, monkeypatch, capsys
):
    own = zoo.from_pretrained(tuned, "collage_qlora").blocks.mlp.up.kernel
    assert isinstance(own.get_value(), policies.FrozenArray)
    np.testing.assert_array_equal(exported(tuned, tmp_path, "--base=run")[UP], own[...])
    assert not capsys.readouterr().err
    monkeypatch.setattr(memory, "bytes_per_device", lambda _: 1000)
    held = zoo.from_pretrained(tuned)
    assert bits(held.blocks.mlp.up.kernel.get_value()) == bits(own.get_value())
    assert "stays quantized" in capsys.readouterr().err
    assert relative_error(logits(held), logits(zoo.from_pretrained(tmp_path))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_opens_without_its_base_and_finds_one_that_moved(
    root, tuned, is_replaced, tmp_path, capsys
):
    expected, own = merged_by_hand(root, tuned), exported(tuned, tmp_path / "own", "--base=run")
    moved = (root / "base").rename(root / "moved")
    try:
        if is_replaced:
            publish(root / "base", seed=1)
        assert bits(exported(tuned, tmp_path / "without")) == bits(own)
        assert "is gone or has changed" in capsys.readouterr().err
        assert (
            relative_error(exported(tuned, tmp_path / "with", f"--base={moved}"), expected) < 1e-6
        )
        assert (
            main(["export", f"--model={tuned}", f"--output={tmp_path}/x", f"--base={tuned}"]) == 1
        )
        assert "doesn't hold the weights" in capsys.readouterr().err
    finally:
        shutil.rmtree(root / "base", ignore_errors=True)
        moved.rename(root / "base")


@pytest.mark.slow
def test_a_run_reports_the_losses_that_evaluate_gives(root, tmp_path, capsys):
    def evaluated(model):
        flags = [f"--config.data.source={root}/text.txt", "--config.seq_len=16", "--part=held_out"]
        assert main(["evaluate", f"--model={model}", "--tokenizer=bytes", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]

    assert train(root, "judged", eval_batches=100) == 0
    said, first = capsys.readouterr().out, runs.records(root / "judged")[0]["eval_loss"]
    exported(root / "judged", tmp_path)
    before, after = evaluated(root / "base"), evaluated(tmp_path)
    cost = re.search(r"Quantizing costs (\S+) of held-out loss", said)
    ends = re.search(r"loss: (\S+) for step 4 as it is exported, and (\S+) for", said)
    found = [float(x) for x in (*cost.groups(), *ends.groups())]
    assert found == pytest.approx([first - before, after, before], abs=3e-3)
    assert abs(first - before) > 0.006 and "didn't help" not in said


def test_a_run_that_beats_only_its_quantized_start_says_so(root, monkeypatch):
    monkeypatch.setattr(verdict, "loss_of_source", lambda *_: 2.0)
    monkeypatch.setattr(verdict, "loss_of_export", lambda *_: 2.1)
    judged = verdict.Verdict(Job(trainer_of(root), None, None, None, print))
    judged.note({"step": 0, "eval_loss": 2.5})
    judged.note({"step": 4, "eval_loss": 2.3})
    warning = judged.conclude(None)
    assert (
        f"step 4 is worse than {root}/base, with a held-out loss of 2.1000 against 2.0" in warning
    )


@pytest.mark.slow
def test_freeze_keeps_its_weights_on_a_mesh_with_release(root):
    keys = {"policy": "collage_6byte", "lora__rank": 0, "freeze": "embed,attention"}
    assert train(root, "part", **keys, gradient_release=True, mesh__fsdp=2, mesh__data=1) == 0
    before, after = (runs.saved_weights(str(root / name)) for name in ("base", "part"))
    kept = {name for name in before if np.array_equal(before[name], after[name])}
    assert kept == {name for name in before if name.startswith(("embed/", "blocks/attention/"))}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"mesh__tensor": 2}, {"microbatches": 2}])
def test_a_mesh_or_microbatches_give_the_same_losses(root, tuned, changes):
    name = next(iter(changes))
    assert train(root, name, **changes, optimizer__name="adamw") == 0
    found, expected = ([r["loss"] for r in runs.records(x)[1:]] for x in (root / name, tuned))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_qlora_config_plans_llama_3_with_all_its_parameters(capsys, monkeypatch):
    # These figures are arithmetic, and compiling the 8B step would take minutes.
    monkeypatch.setattr(Topology, "missing_extra", "cuda")
    flags = ["--config=llama3_8b", "--config.policy=collage_qlora", "--config.lora.rank=16"]
    assert main(["plan", *flags, "--topology=h100:1", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    adapters = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18_432)
    assert plan["parameters"] == 8_030_261_248 + adapters
    wide = 2 * 128_256 * 4096 + 65 * 4096
    assert plan["bytes_per_device_by_role"]["frozen"] == 2 * wide + (8_030_261_248 - wide) * 17 / 32


def test_commands_use_a_qlora_run_as_it_is_exported_unless_told_otherwise():
    run = config.Run(policy="collage_qlora").updated({"lora": {"rank": 2}})

    def chosen(run, flag=None, **overrides):
        return options.policy(types.SimpleNamespace(policy=flag), overrides, run).name

    assert (chosen(run), chosen(run, "bf16")) == ("fp32", "bf16")
    assert chosen(run, policy="collage_qlora") == "collage_qlora"
    assert chosen(run.updated({"policy": "collage_plus"})) == "collage_plus"
