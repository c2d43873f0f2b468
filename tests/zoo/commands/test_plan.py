"""`python -m zoo plan`."""

import dataclasses
import importlib.util
import json
import runpy
import sys

import jax
import pytest

from tests.zoo import fake_hub
from zoo import config, data
from zoo.commands import main
from zoo.runs.planning import descriptions, plan, topology

SMALL = ["--config=llama_collage", "--config.model.layers=1", "--config.policy=bf16"]
SMALL += ["--config.seq_len=8"]
needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the tpu extra"
)


def plans(capsys, *flags):
    assert main(["plan", "--json", *flags]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@needs_libtpu
@pytest.mark.slow
def test_a_smaller_mesh_is_compiled_for_the_first_chips(capsys):
    (found,) = plans(capsys, *SMALL, "--topology=v5e:2x2", "--config.mesh.data=1")
    assert found["mesh"] == {"data": 1, "fsdp": 1, "expert": 1, "tensor": 1}
    assert sum(found["bytes_per_device_by_role"].values()) == 8 * found["parameters"]
    assert 6 * found["parameters"] < found["peak_bytes_per_device"] < 2**28
    assert found["fits"] and found["largest_microbatch"] == 16


@needs_libtpu
@pytest.mark.slow
def test_what_a_tpu_refuses_doesnt_fit(capsys):
    huge = ["--config.model.mlp_width=8388608", "--config.batch_size=1", "--config.mesh.data=1"]
    (found,) = plans(capsys, *SMALL, *huge, "--topology=v5e:2x2")
    assert found["fits"] is False and found["largest_microbatch"] == 0
    assert found["peak_bytes_per_device"] >= 6 * found["parameters"] > 16 * 2**30


def test_without_a_compiler_it_gives_arithmetic_and_names_the_extra(capsys, monkeypatch):
    monkeypatch.setattr(descriptions, "plugins", lambda *_: [])
    flags = [*SMALL, "--topology=h100:16", "--config.mesh.fsdp=8"]
    light, plus = plans(capsys, *flags, "--policies=collage_light,collage_plus")
    for found, size in ((light, 10), (plus, 12)):
        assert 8 * sum(found["bytes_per_device_by_role"].values()) == size * found["parameters"]
        assert found["peak_bytes_per_device"] is found["fits"] is None
    assert main(["plan", *flags]) == 0
    assert "pip install '.[cuda]'" in capsys.readouterr().out
    assert main(["plan", *SMALL, "--topology=v100:1"]) == 0
    assert "pip install '.[cuda12]'" in capsys.readouterr().out


def test_an_older_jaxs_plugin_counts_as_no_compiler(capsys, monkeypatch, tmp_path):
    (library := tmp_path / "jax_plugins/xla_cuda13/xla_cuda_plugin.so").parent.mkdir(parents=True)
    library.write_text("It describes no card.")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    assert library in descriptions.plugins()
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert main(["plan", *SMALL, "--topology=rtx4090:1", "--fit"]) == 1
    assert "upgrade to JAX 0.12, which needs Python 3.12" in capsys.readouterr().err


def test_a_model_on_the_hub_is_planned_from_its_config_alone(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(descriptions, "plugins", lambda *_: [])
    theirs = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs |= {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 10}
    files = {"config.json": json.dumps(theirs), "model.safetensors": "", "tokenizer.json": "{}"}
    flags = ["--config=finetune_chat", "--config.init_from=a/b", "--config.data.tokenizer=a/gated"]
    with fake_hub.serving(tmp_path) as server:
        server.publish("a/b", files)
        (found,) = plans(capsys, *flags, "--topology=t4:1")
    assert server.fetched == ["config.json"] and found["compute_dtype"] == "float16"
    assert found["parameters"] == 2 * (4 * 8 * 8 + 3 * 8 * 16 + 2 * 8) + 2 * 10 * 8 + 8


@pytest.mark.parametrize(("command", "platforms"), [("plan", "cpu"), ("train", "cuda,cpu")])
def test_a_process_that_only_plans_opens_no_accelerator(command, platforms, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zoo", command])
    monkeypatch.setattr("zoo.commands.main", lambda _: jax.config.jax_platforms)
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        with pytest.raises(SystemExit, match=f"^{platforms}$"):
            runpy.run_module("zoo", run_name="__main__")
    finally:
        jax.config.update("jax_platforms", "cpu")


def test_a_later_command_may_still_take_the_accelerators(capsys, monkeypatch):
    asked = []
    monkeypatch.setattr(descriptions, "plugins", lambda *_: ["there"])

    def describe(_):
        asked.append(jax.config.jax_platforms)
        raise NotImplementedError

    monkeypatch.setattr(topology.Topology, "_describe", describe)
    jax.devices()  # JAX has now chosen the CPU, whatever the next line says.
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        assert main(["plan", *SMALL, "--topology=l4:1"]) == 1
        assert asked == ["cpu"] and jax.config.jax_platforms == "cuda,cpu"
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert "plan in a new process" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--topology is missing"),
        (["--topology=v5x:2x2"], "v5x"),
        (["--topology=v5p:2x2"], "must look like v5p:2x2x1"),
        (["--topology=h100:12"], "hosts of 8"),
        (["--topology=h100:8", "--slices=2"], "for TPUs only"),
        (["--topology=h100:8", "--policies=collage"], "collage_plus"),
        (["--topology=h100:8", "--config.mesh.data=16"], "doesn't fit 8 devices"),
        (["--topology=h100:8", "--config.data.tokenizer=a/b"], "model.vocabulary=0 must be set"),
    ],
)
def test_bad_input_gets_one_line(flags, message, capsys):
    assert main(["plan", *SMALL, *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("kind", ["gpt", "bert", "roberta", "classifier"])
def test_the_planned_batch_is_the_datas(kind, tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(f'{{"text": "{"a" * i}", "label": {i % 2}}}\n' for i in range(9, 99)))
    labelled = {"data.label_field": "label"} if kind == "classifier" else {}
    changes = {"data.source": str(path), "seq_len": "16", **labelled}
    run = config.resolve(f"{'bert' if labelled else kind}_collage", changes)
    dataset = data.load(run.data, run.seq_len, run.model)
    batch = next(dataset.train_batches(run.batch_size, 0, 0))
    run = dataclasses.replace(run, model=dataset.complete(run.model))
    assert plan.batch_shapes(run) == {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in batch.items()
    }


def test_the_search_agrees_with_trying_every_size():
    sizes = [2**power for power in range(3, 11)]
    for limit in [0, *sizes]:
        for given in sizes:
            tried = []

            def fits(size, limit=limit, tried=tried):
                tried.append(size)
                return size <= limit

            assert plan.largest_that_fits(sizes, fits, {given: given <= limit}) == limit
            assert len(tried) <= 4 and given not in tried
    assert plan.largest_that_fits(sizes, lambda size: size == 1024, {8: False}) == 1024
