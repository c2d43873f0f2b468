"""LoRA on a mixture of experts: which layers it takes, and a run that adapts the experts."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from policies.extend import depths
from tests.helpers import relative_error
from tests.zoo import publishing, runs
from tests.zoo.models.make_reference import FOLDER
from zoo import models
from zoo.commands import main
from zoo.errors import UserError
from zoo.models import lora, weights
from zoo.pretrained import huggingface

ATTENTION = {f"attention/{name}" for name in ("query", "key", "value", "out")}
EXPERTS = {f"mlp/experts/{name}" for name in ("gate", "up", "down")}


def adapted(name, targets):
    """The layers of a reference model that get an adapter, by their paths within a block."""
    settings = lora.LoraConfig(rank=1, targets=targets)
    model = weights.abstract(huggingface.Published(str(FOLDER / name)).config)
    model = nnx.eval_shape(lambda model: lora.adapt(model, settings, jax.random.key(0)), model)
    found = (depths.uncut(name) for name in weights.parameters(model) if name.endswith("/lora/a"))
    return {name.removeprefix("blocks/").removesuffix("/lora/a") for name in found}


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("granite_moe", "blocks", ATTENTION),
        ("granite_moe", "blocks,experts", ATTENTION | EXPERTS),
        ("qwen3_5_moe", "mlp", {f"mlp/shared/{name}" for name in ("gate", "up", "down")}),
        ("gemma4_moe", "mlp", {f"mlp/{name}" for name in ("gate", "up", "down")}),
        ("qwen3_moe", "down_proj", {"mlp/down"}),
        ("qwen3_moe", "experts/down", {"mlp/experts/down"}),
    ],
)
def test_experts_get_adapters_only_by_name_and_routers_never(name, targets, expected):
    assert adapted(name, targets) == expected


@pytest.mark.parametrize(
    ("targets", "message"), [("mlp", "matches only experts"), ("router", "none of these layers")]
)
def test_a_pattern_that_would_adapt_nothing_is_refused(targets, message):
    with pytest.raises(UserError, match=message):
        adapted("granite_moe", targets)


@pytest.mark.slow
def test_the_experts_adapters_train_over_nf4_on_a_mesh_and_serve_every_command(tmp_path, capsys):
    shape = {"layers": 2, "width": 32, "heads": 2, "mlp_width": 64, "experts": 4}
    shape = models.ModelConfig(family="granite_moe", **shape).completed(256, 16)
    rng, (base, run, merged) = np.random.default_rng(0), (tmp_path / x for x in "abc")
    drawn = {k: rng.normal(k.endswith("scale"), 0.1, s) for k, s in weights.shapes(shape).items()}
    base.mkdir()
    publishing.write(base, shape, drawn, "bfloat16", {})
    keys = {"init_from": base, "policy": "collage_qlora", "log_edq": False, "model__dropout": 0}
    keys |= {"lora__rank": 2, "lora__targets": "experts", "optimizer__learning_rate": 0.01}
    keys |= {"mesh__data": 1, "mesh__expert": 2, "eval_batches": 100}
    assert runs.train(run, runs.write_text(tmp_path / "text.txt"), **keys) == 0
    first, *_, last = (record["eval_loss"] for record in runs.records(run) if "eval_loss" in record)
    assert last < first - 0.1

    def said(command, model, *flags):
        capsys.readouterr()
        assert main([command, f"--model={model}", "--tokenizer=bytes", *flags]) == 0
        return capsys.readouterr().out

    measured = json.loads(said("evaluate", run, "--json", "--policy=collage_qlora"))
    assert measured["loss"] == pytest.approx(last, abs=0.01)
    said("export", run, f"--output={merged}")
    expected, trained = runs.saved_weights(str(base)), runs.trained_weights(run)
    for layer in EXPERTS:
        a, b = (trained[f"blocks/{layer}/lora/{x}"] for x in "ab")
        expected[f"blocks/{layer}/kernel"] += 8 * a @ b
    assert relative_error(runs.saved_weights(str(merged)), expected) < 1e-6
    greedy = ["--prompt=pair of", "--temperature=0", "--tokens=6"]
    assert said("sample", run, *greedy) == said("sample", merged, *greedy)
