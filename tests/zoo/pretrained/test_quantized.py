"""Reading published quantized models, and what is refused."""

import copy
import json
import re
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from policies.extend import is_published, paths
from tests.helpers import bits
from tests.zoo import publishing, runs
from tests.zoo.pretrained import quantized_models
from tests.zoo.pretrained.quantized_models import MODELS
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import huggingface

KINDS = ("fp8", "mixed", "gpt_oss")
QUERY, UP = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for kind in KINDS:
        quantized_models.publish(root / kind, kind)
    return root


def tensors(folder):
    published = huggingface.Published(str(folder))
    return publishing.tensors(published.config, published.lazy_weights())


@pytest.mark.parametrize("kind", KINDS)
def test_weights_have_the_files_values_in_about_its_bytes(root, kind):
    found, expected = tensors(root / kind), quantized_models.load(root / kind / "wide")
    assert bits({name: x.astype("f4") for name, x in found.items()}) == bits(expected)
    published = huggingface.Published(str(root / kind))
    assert published.declared == published.config
    held = jax.tree.leaves([weight.like for weight in published.lazy_weights().values()])
    in_file = sum(x.nbytes for x in quantized_models.load(root / kind).values())
    assert sum(x.size * x.dtype.itemsize for x in held) < 1.1 * in_file


def test_older_fp8_has_one_scale_for_a_tensor_and_one_for_its_inputs(root, tmp_path):
    config = json.loads((root / "fp8/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    content, scale = quantized_models.load(root / "fp8"), np.array(0.003, "f4")
    del content[f"{UP}_scale_inv"]
    content |= {f"{UP}_scale": scale, UP.replace("weight", "input_scale"): scale.copy()}
    quantized_models.save(tmp_path, content)
    np.testing.assert_array_equal(tensors(tmp_path)[UP], content[UP].astype("f4") * scale)
    assert "activations" in huggingface.Published(str(tmp_path)).note


def test_a_trainer_keeps_the_frozen_weights_and_widens_the_trained_ones_into_pairs(root):
    model, name = zoo.from_pretrained(root / "fp8"), "blocks/mlp/up/kernel"
    before = paths.weights(nnx.state(model, nnx.Param))
    wrt = nnx.All(nnx.Param, nnx.PathContains("up"))
    policy = policies.get("collage_plus").replace(frozen="nf4")
    trainer = zoo.Trainer(model, optax.sgd(0.1), policy=policy, wrt=wrt, mesh={"fsdp": 2})
    kept = {n: w for n, w in trainer.spec.frozen_weights(trainer.state).items() if is_published(w)}
    assert len(kept) == 6 and bits(kept) == bits({name: before[name] for name in kept})
    assert trainer.memory.dtypes["frozen"] == ("bfloat16", "float8_e4m3fn")
    pair = trainer.spec.trained_weights(trainer.state)[name].whole()
    np.testing.assert_allclose(pair, runs.saved_weights(str(root / "fp8/wide"))[name], rtol=2**-15)


@pytest.mark.slow
def test_propagated_scales_get_wide_weights(root):
    model = zoo.from_pretrained(root / "fp8", "collage_scalify")
    assert not any(map(is_published, paths.weights(nnx.state(model, nnx.Param)).values()))
    assert weights.parameters(model)["blocks/mlp/up/kernel/data"].shape == (2, 32, 240)


def compressed(weights=(), **changes):
    settings = copy.deepcopy(MODELS["mixed"][1]) | changes
    settings["config_groups"]["a"]["weights"].update(weights)
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method='awq' isn't supported; use the model that it was"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size makes blocks"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), "format='sparse-bitmask'"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(format="marlin-24"), "format='marlin-24'"),
        (compressed(ignore=["re:("]), "is no regular expression"),
        (compressed({"actorder": "group"}), "without g_idx"),
        (compressed({"num_bits": 3}), "('int', 3)"),
        (
            compressed({"group_size": 32}),
            "weight_scale has shape (32, 2), and config.json makes",
        ),
        (compressed({"symmetric": False}), "has no zero point"),
        (None, "has no tensor model.layers.0.self_attn"),
    ],
)
def test_a_config_is_refused_by_name(root, tmp_path, settings, message):
    shutil.copy(root / "mixed/model.safetensors", tmp_path)
    config = json.loads((root / "mixed/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(UserError, match=re.escape(message)):
        huggingface.Published(str(tmp_path)).lazy_weights()


@pytest.mark.parametrize(
    ("kind", "name", "tensor", "message"),
    [
        ("fp8", f"{UP}_scale_inv", None, f"{UP} has no scale"),
        ("fp8", UP, np.zeros((240, 32), "f4"), "is float32, and not float8_e4m3fn"),
        ("fp8", f"{UP}_scale_inv", np.float32([[1], [np.nan]]), "weights that aren't finite"),
        ("mixed", f"{UP}_global_scale", np.float32([0]), "weights that aren't finite"),
        ("mixed", f"{QUERY}_g_idx", np.zeros(32, "i4"), "g_idx reorders"),
        ("mixed", f"{QUERY}_shape", np.int64([32, 31]), "holds [32, 31]"),
        ("mixed", f"{QUERY}_zero_point", np.ones((32, 2), "i1"), "though the weight is symmetric"),
    ],
)
def test_a_damaged_file_is_refused(root, tmp_path, kind, name, tensor, message):
    shutil.copy(root / kind / "config.json", tmp_path)
    content = quantized_models.load(root / kind) | {name: tensor}
    quantized_models.save(tmp_path, {key: x for key, x in content.items() if x is not None})
    with pytest.raises(UserError, match=re.escape(message)):
        tensors(tmp_path)


def test_gguf_is_refused_as_a_file_and_as_a_folder(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for name in (tmp_path / "model.gguf", tmp_path):
        with pytest.raises(UserError, match="is in GGUF, which can't be loaded; use the model"):
            zoo.from_pretrained(name)
