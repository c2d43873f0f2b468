"""Distillation: the arithmetic, its memory, and runs with `teacher=NAME` and `teacher=init`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.zoo import fake_hub, runs
from tests.zoo.models.test_long_rows import batch_of, model_of
from zoo import config
from zoo.checkpoints import store
from zoo.commands import main
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import ModelConfig, losses, weights
from zoo.pretrained import origins
from zoo.runs import capacity, setup
from zoo.tasks.distillation import Distillation

REFERENCE = runs.ROOT / "tests/zoo/models/reference"
MIXTURE = {"family": "qwen3_moe", "experts": 4, "active_experts": 2, "balance_loss": 0.1}


def tiny(vocabulary, length=70, family="llama", **keys):
    shape = ModelConfig(family=family, layers=1, width=16, heads=2, **keys)
    return shape.completed(vocabulary, length)


@pytest.mark.parametrize(
    "shapes",
    [
        (tiny(208), tiny(200, family="gpt")),
        pytest.param(
            (tiny(200, **MIXTURE), tiny(208, family="gemma4", logit_softcap=2.0)),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_whole_logits(shapes, monkeypatch):
    """The rows are packed, and the two tables are padded differently."""
    monkeypatch.setattr(losses, "MOST_LOGITS", 32 * 408)
    (student, teacher), batch = map(model_of, shapes), batch_of(shapes[0])
    task, key = Distillation(teacher=teacher, kl_weight=0.7), jax.random.key(0)
    size, rows = student.config.vocabulary, {"segments": batch["segments"]}

    def plain(model, teacher):
        features, routed = model.forward(batch["inputs"], **rows)
        ours = jax.nn.log_softmax(model.logits(features))
        theirs = jax.nn.softmax(teacher(batch["inputs"], **rows)[..., :size])
        kl = (theirs * (jnp.log(theirs) - ours[..., : theirs.shape[-1]])).sum(-1)
        entropy = -jnp.take_along_axis(ours, batch["targets"][..., None], -1)[..., 0]
        kl, entropy = (x.mean(where=batch["weights"] > 0) for x in (kl, entropy))
        return entropy + 0.7 * kl + routed.get("balance_loss", 0), kl

    def in_blocks(model, teacher):
        loss, metrics = task.loss(model, batch, key, teacher)
        return loss, metrics["kl"]

    found, expected = (
        jax.tree.leaves(nnx.jit(nnx.value_and_grad(each, has_aux=True))(student, teacher))
        for each in (in_blocks, plain)
    )
    assert expected[1] > 0.01
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max() + 1e-7)


def test_neither_models_logits_are_held_whole(monkeypatch):
    vocabulary, length = 2**15, 512
    monkeypatch.setattr(losses, "MOST_LOGITS", 64 * vocabulary)
    model = weights.abstract(tiny(vocabulary, length))
    task, (graphdef, state) = Distillation(teacher=model, kl_weight=1.0), nnx.split(model)

    def loss(own, theirs, batch):
        student, teacher = nnx.merge(graphdef, own), nnx.merge(graphdef, theirs)
        return task.loss(student, batch, jax.random.key(0), teacher)[0]

    batch = task.batch_shapes(model.config, 2, length)
    compiled = jax.jit(jax.grad(loss)).lower(state, state, batch).compile()
    one_models_logits = 2 * length * vocabulary * 4
    assert compiled.memory_analysis().temp_size_in_bytes < one_models_logits / 3


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    """A workdir, whose export in bfloat16 lies beside it."""
    folder = tmp_path_factory.mktemp("teacher") / "run"
    assert runs.train(folder, text, **runs.CHEAPEST | {"steps": 20, "checkpoint__every": 10}) == 0
    export = [f"--model={folder}", f"--output={folder.parent / 'export'}", "--dtype=bfloat16"]
    assert main(["export", *export]) == 0
    return folder


def set_up(text, **changes):
    run = config.resolve("gpt_collage", runs.overrides(text, **runs.CHEAPEST | changes))
    return setup.set_up(run)


def test_a_student_nears_its_teacher_and_needs_it_only_to_train(text, trained, tmp_path, capsys):
    teacher, student = shutil.copytree(trained, tmp_path / "teacher"), tmp_path / "student"
    keys = runs.CHEAPEST | {"teacher": teacher, "microbatches": 2, "steps": 16, "seed": 1}
    keys |= {"model__width": 16, "model__vocabulary": 264, "checkpoint__every": 0}
    assert runs.train(student, text, **keys) == 0
    first, *steps, last = runs.records(student)
    assert last["eval_kl"] < first["eval_kl"] / 2
    assert last["eval_loss"] == pytest.approx(last["eval_cross_entropy"] + last["eval_kl"])
    assert all(0 < record["kl"] < record["loss"] for record in steps)
    shown = capsys.readouterr().out
    assert f"KL {last['kl']:.4f}" in shown and f"KL {last['eval_kl']:.4f}" in shown
    held, alone = (store.read_manifest(origins.locate(str(x))) for x in (student, teacher))
    assert held.arrays.keys() == alone.arrays.keys()

    def refusal(**changes):
        assert runs.train(student, text, **keys | {"steps": 20} | changes) == 1
        return capsys.readouterr().err

    assert "can't resume with ''" in refusal(teacher="")
    assert "teacher_weight=1.0 and can't resume with 2.0" in refusal(teacher_weight=2)
    shutil.rmtree(teacher / "checkpoints/20")  # The name now stands for other weights.
    assert "has other weights" in refusal()

    shutil.rmtree(teacher)
    assert main(["evaluate", f"--model={student}", "--json", "--batches=2"]) == 0
    alone = json.loads(capsys.readouterr().out)
    assert alone["perplexity"] == pytest.approx(last["perplexity"], rel=1e-3)
    assert main(["export", f"--model={student}", f"--output={tmp_path / 'export'}"]) == 0


@pytest.mark.slow
def test_the_starting_model_teaches_after_a_resume_too(text, trained, tmp_path):
    keys = runs.CHEAPEST | {"init_from": trained, "teacher": "init", "policy": "collage_6byte"}
    keys |= {"gradient_release": True, "offload": "both", "mesh__fsdp": 2}
    assert runs.train(tmp_path, text, **keys) == 0
    first, *_, last = runs.records(tmp_path)
    assert first["eval_kl"] == 0 and last["eval_kl"] > 1e-3
    shutil.rmtree(tmp_path / "checkpoints/4")
    assert runs.train(tmp_path, text, **keys) == 0
    assert runs.records(tmp_path)[-1]["eval_kl"] == last["eval_kl"]


@pytest.mark.slow
def test_under_qlora_the_starting_model_costs_only_adapters(text, trained, tmp_path):
    keys = {"init_from": trained.parent / "export", "teacher": "init", "policy": "collage_qlora"}
    keys |= {"lora__rank": 2}
    trainer, _ = set_up(text, **keys)
    adapters = trainer.memory.parameters - trainer.memory.frozen
    assert capacity.side_bytes(trainer) == {"teacher": 2 * adapters}
    assert runs.train(tmp_path, text, **runs.CHEAPEST | keys) == 0
    first, *_, last = runs.records(tmp_path)
    assert first["eval_kl"] == 0 and last["eval_kl"] > 1e-4


@pytest.mark.slow
def test_a_quantized_teacher_on_conversations_and_a_mesh(trained, tmp_path):
    chats, export = tmp_path / "chats.jsonl", trained.parent / "export"
    rows = ({"prompt": "a", "completion": "of words"[: 1 + n % 7] + str(n)} for n in range(40))
    chats.write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    keys = {"init_from": export, "teacher": export, "teacher_policy": '{"frozen": "int8"}'}
    keys |= {"mesh__tensor": 2, "data__chat_template": tmp_path / "plain.jinja"}
    assert runs.train(tmp_path / "run", chats, **runs.CHEAPEST | keys) == 0
    # The two differ only by the teacher's rounding.
    assert 1e-8 < runs.records(tmp_path / "run")[0]["eval_kl"] < 1e-2


def without_weights(trained, folder):
    export = trained.parent / "export"
    return shutil.copytree(export, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def test_another_tokenizer_of_the_same_size_is_refused(text, trained, tmp_path):
    folder = without_weights(trained, tmp_path / "other")
    tokenizers.load("bytes").save(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {"<0x41>": 0x42, "<0x42>": 0x41}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(UserError, match=r"other' has another vocabulary: the id 65 is '<0x42>'"):
        set_up(text, teacher=folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher": REFERENCE / "llama", "seq_len": 8}, "it has 32 tokens, and the student 256"),
        ({"teacher": REFERENCE / "llama"}, "has 12 positions, too few for seq_len=16"),
        ({"teacher": REFERENCE / "bert"}, "is an encoder"),
        ({"teacher": REFERENCE / "llama", "model__family": "roberta"}, "text and chat tasks"),
        ({"teacher": "init"}, "init_from"),
        ({"teacher": "./nowhere"}, "teacher='./nowhere' can't be read"),
        ({"teacher_weight": -1}, "must be at least 0"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(keys, message, text):
    with pytest.raises(UserError, match=message):
        set_up(text, **keys)


def test_the_capacity_check_counts_a_teacher_without_its_weights(text, trained, tmp_path):
    folder = without_weights(trained, tmp_path / "huge")
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"intermediate_size": 2**35}))
    with pytest.raises(UserError, match=r"with 6,144\.\d+ GiB for the teacher, needs"):
        set_up(text, teacher=folder)


def test_plan_counts_a_teacher_from_its_config_alone(text, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("zoo.runs.planning.topology.Topology.missing_extra", "tpu")
    files = {path.name: path.read_bytes() for path in (trained.parent / "export").iterdir()}
    with fake_hub.serving(tmp_path) as server:
        server.publish("someone/teacher", files)
        keys = runs.CHEAPEST | {"teacher": "someone/teacher"}
        flags = [each for each in runs.flags("", text, **keys) if each.startswith("--config")]
        assert main(["plan", *flags, "--topology=v5e:1x1", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["bytes_per_device_by_role"]["teacher"] == 2 * plan["parameters"]
    assert set(server.fetched) - {"README.md"} == {"config.json"}
