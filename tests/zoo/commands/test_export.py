"""`export --quantize`: its defaults, its refusals, and its measure of the loss."""

import json
import re

import gguf
import numpy as np
import pytest
from huggingface_hub import ModelCard

from tests.zoo import runs
from tests.zoo.pretrained import served_models
from zoo.commands import main
from zoo.pretrained import export
from zoo.runtime import memory

KEYS = {**runs.CHEAPEST, "model__layers": 2, "steps": 2, "eval_batches": 1, "imitation_steps": 0}
# The search for scales in Q4_0 is slow to compile, so only one matrix has that format.
SERVING = {"serving": "q8_0", "overrides": {"up": {"serving": "q4_0"}}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    served_models.publish(root / "base")
    runs.write_text(root / "text.txt")
    return root


@pytest.fixture(scope="module")
def trained(root):
    """A run that has trained adapters through the rounding, on a base in NF4."""
    policy = json.dumps({"frozen": "nf4", **SERVING})
    keys = KEYS | {"policy": policy, "lora__rank": 2, "init_from": root / "base"}
    assert runs.train(root / "run", root / "text.txt", **keys) == 0
    return root / "run"


def exported(capsys, model, output, *flags, status=0):
    capsys.readouterr()
    assert main(["export", f"--model={model}", f"--output={output}", *flags]) == status
    return "".join(capsys.readouterr())


def losses_in(said):
    return tuple(
        map(float, re.search(r"([\d.]+) before rounding and ([\d.]+) after", said).groups())
    )


@pytest.mark.slow
def test_a_run_is_exported_as_it_was_measured(trained, tmp_path, capsys):
    said = exported(capsys, trained, tmp_path / "a.gguf")
    before, after = losses_in(said)
    assert (
        after == pytest.approx(runs.records(trained)[-1]["eval_loss"], abs=1e-4) and before != after
    )
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert (types["blk.1.ffn_up.weight"], types["blk.1.ffn_down.weight"]) == ("Q4_0", "Q8_0")
    card = ModelCard.load(tmp_path / "a.README.md")
    assert [x.metric_value for x in card.data.eval_results] == [before, after]
    assert "trained through" in card.text and "--config.serving" not in said


@pytest.mark.slow
def test_a_run_whose_data_is_gone_is_still_exported(root, trained, tmp_path, capsys):
    moved = (root / "text.txt").rename(tmp_path / "moved.txt")
    try:
        said = exported(capsys, trained, tmp_path / "a.gguf")
    finally:
        moved.rename(root / "text.txt")
    assert "--config.data.source=FILE" in said and (tmp_path / "a.gguf").is_file()


@pytest.mark.slow
def test_other_weights_of_that_run_say_what_they_are(trained, tmp_path, capsys):
    assert "q8_0; export to a file" in exported(capsys, trained, tmp_path / "out", status=1)
    for name, flag in {"wide": "--quantize=none", "adapter": "--adapter"}.items():
        said, card = exported(capsys, trained, tmp_path / name, flag), tmp_path / name / "README.md"
        assert all("that it was trained for" in text for text in (said, card.read_text()))
    np.testing.assert_equal(*(runs.saved_weights(str(x)) for x in (tmp_path / "wide", trained)))


@pytest.mark.slow
def test_a_published_model_is_measured_on_the_data_that_is_named(root, tmp_path, capsys):
    flags = ["--tokenizer=bytes", f"--config.data.source={root}/text.txt", "--batches=1"]
    said = exported(capsys, root / "base", tmp_path / "out", "--quantize=int4", *flags)
    assert main(["evaluate", f"--model={root}/base", "--json", *flags]) == 0
    assert losses_in(said)[0] == pytest.approx(
        json.loads(capsys.readouterr().out)["loss"], abs=1e-4
    )


def test_an_export_that_cannot_be_measured_is_kept(root, tmp_path, capsys, monkeypatch):
    said = exported(capsys, root / "base", tmp_path / "a.gguf", "--tokenizer=bytes")
    assert "--config.data.source=" in said
    types = {x.tensor_type.name for x in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert types == {"BF16", "F32"}
    monkeypatch.setattr(memory, "bytes_per_device", lambda _: 1000)
    flags = ["--tokenizer=bytes", f"--config.data.source={root}/text.txt"]
    assert "too large" in exported(capsys, root / "base", tmp_path / "b.gguf", *flags)
    assert (tmp_path / "b.gguf").is_file() and (tmp_path / "b.README.md").is_file()


def only(pattern, serving, others):
    return json.dumps({"serving": others, "overrides": {pattern: {"serving": serving}}})


@pytest.mark.parametrize(
    ("model", "output", "flag", "message"),
    [
        ("llama", "a.gguf", "--quantize=fp8", "can't hold fp8; export to a folder"),
        ("llama", "a.gguf/", "--quantize=fp8", "can't hold fp8; export to a folder"),
        ("llama", "out", "--quantize=int5", "did you mean 'int4'"),
        ("llama", "a.gguf", "--quantize=Q4_K_M", "give it to llama-quantize"),
        ("llama", "a.gguf", "--adapter", "leave out --adapter"),
        ("llama", "a.gguf", "--config.data.source=gone.txt", "gone.txt"),
        ("llama", "out", f"--quantize={only('mlpp', None, 'fp8')}", "'mlpp' matches nothing"),
        ("llama", "out", f"--quantize={only('embed', 'fp8', 'fp8')}", "embed/embedding"),
        ("pythia", "out", f"--quantize={only('key', 'fp8', 'int4')}", "query_key_value"),
        ("gpt_oss", "out", "--quantize=int4", "experts/down/kernel of gpt_oss"),
        ("granite_moe", "out", f"--quantize={only('down', 'fp8', 'int4')}", "nothing could load"),
    ],
)
def test_what_no_file_can_hold_is_refused_before_any_work(
    model, output, flag, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr(export.Export, "write")
    base = served_models.publish(tmp_path / "base", model)
    said = exported(capsys, base, f"{tmp_path}/{output}", flag, "--tokenizer=bytes", status=1)
    assert message in said
    assert list(tmp_path.iterdir()) == [base]


def test_a_shape_without_whole_blocks_is_refused_by_name(tmp_path, capsys):
    base = served_models.publish(tmp_path / "base", mlp_width=48)
    said = exported(capsys, base, tmp_path / "out", "--quantize=int4", status=1)
    assert "blocks/mlp/down/kernel: it has 48 inputs" in said


@pytest.mark.slow
@pytest.mark.parametrize(("output", "format"), [("a.gguf", "q4_0"), ("out", "int4")])
def test_a_failed_export_leaves_nothing_and_none_overwrites(output, format, root, tmp_path, capsys):
    base, flags = served_models.publish(tmp_path / "base"), ["--tokenizer=bytes"]
    with (base / "model.safetensors").open("r+b") as file:
        file.seek(-2000, 2)
        file.write(b"\xff" * 4)
    said = exported(capsys, base, tmp_path / output, f"--quantize={format}", *flags, status=1)
    assert "aren't finite" in said and list(tmp_path.iterdir()) == [base]
    (tmp_path / output).write_text("mine")
    assert "already exists" in exported(capsys, root / "base", tmp_path / output, *flags, status=1)
    assert (tmp_path / output).read_text() == "mine"
