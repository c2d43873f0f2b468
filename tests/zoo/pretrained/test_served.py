"""An export holds the weights that a trainer's forward pass saw, or else rounds its best ones."""

import gguf
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from policies.extend import serving
from tests.helpers import mostly_slow
from tests.zoo import runs
from tests.zoo.pretrained import served_models
from tests.zoo.pretrained.served_models import TOKENS
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import lazy, lora
from zoo.models.trained import Trained
from zoo.pretrained import export, origins, served

BY_DEPTH = {"blocks/0/mlp": {"serving": "nvfp4"}, "blocks/-1/attention": {"serving": None}}
# Each has a model, a preset, its format and overrides, the `lora.*` keys, and a mesh.
CASES = {
    "pairs": ("llama", "collage_plus", "int4", BY_DEPTH, {}, {"fsdp": 2}),
    "float32": ("granite_moe", "fp32", "nvfp4", {}, {}, None),
    "lora": ("gpt2", "fp32", "fp8", {}, {"rank": 3, "tokens": "5"}, None),
    "qlora": (
        "qwen3_moe",
        "collage_qlora",
        "int4",
        {},
        {"rank": 2, "targets": "experts,key"},
        None,
    ),
}
BATCH = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "weights": np.ones((8, 15), "f4")}


def moved_trainer(base, policy, adapters=None, mesh=None):
    """A trainer whose trained weights have all moved. No step is taken, since that is costly."""
    settings, rng = lora.LoraConfig(**adapters or {}), np.random.default_rng(0)
    model = lora.adapt(zoo.from_pretrained(base), settings, jax.random.key(0))
    wrt = Trained((), bool(adapters), False)
    trainer = zoo.Trainer(model, optax.sgd(0.1), policy=policy, wrt=wrt, mesh=mesh)
    state = jax.device_get(trainer.state)
    for name in state:
        if name.startswith("model/") and name not in trainer.spec.frozen_arrays:
            noise = rng.normal(0, 0.01, state[name].shape)
            state[name] = (state[name] + noise).astype(state[name].dtype)
    trainer.state = state
    return trainer


def seen_by(trainer):
    """The weights that the forward pass computes with, and the names of the rounded ones."""
    model = trainer.model
    rounded = trainer.policy.served_weights(lambda model: model(TOKENS), model)
    held = trainer.spec.held_weights(trainer.state, trainer.policy)
    found = {name: weight.whole() for name, weight in held.items() if not lora.is_adapter(name)}
    return found | {name: np.asarray(x.value()) for name, x in rounded.items()}, set(rounded)


def logits(model):
    return np.asarray(nnx.jit(lambda model: model(TOKENS))(model), "f4")


@pytest.mark.parametrize("case", mostly_slow(CASES, "pairs"))
def test_the_file_is_the_model_that_was_trained(case, tmp_path):
    name, preset, format, overrides, adapters, mesh = CASES[case]
    policy = policies.get(preset).replace(serving=format, overrides=overrides)
    trainer = moved_trainer(served_models.publish(tmp_path / "base", name), policy, adapters, mesh)
    trainer.export(tmp_path / "out")
    if preset == "fp32":
        found = logits(zoo.from_pretrained(tmp_path / "out"))
        np.testing.assert_allclose(found, logits(trainer.model), atol=1e-5)
        return
    # Two programs round differently in bfloat16, so logits wouldn't show one wrong code.
    expected, rounded = seen_by(trainer)
    found = origins.merged_weights(str(tmp_path / "out"), None, trainer.spec.fresh.config)
    assert len(rounded) > 8
    np.testing.assert_equal(lazy.read_all(found), expected)


@pytest.mark.slow
def test_another_format_rounds_the_low_words_too_and_is_measured(tmp_path):
    policy = policies.get("collage_plus").replace(serving="int4")
    trainer = moved_trainer(served_models.publish(tmp_path / "base"), policy)
    with pytest.warns(UserWarning, match="that it was trained for, which are in int4"):
        losses = trainer.export(
            tmp_path / "a.gguf", quantize="q4_0", tokenizer="bytes", held_out=[BATCH]
        )
    assert 0 < abs(losses["after"] - losses["before"]) < 0.1
    assert f"{losses['after']:.4f}" in (tmp_path / "a.README.md").read_text()
    name = "blocks/mlp/down/kernel"
    best = trainer.spec.held_weights(trainer.state)[name].whole()[1].T
    high = np.asarray(trainer.state[f"model/{name}"], "f4")[1].T
    stored = {x.name: x for x in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    found = stored["blk.1.ffn_down.weight"]
    values = gguf.dequantize(found.data, found.tensor_type)
    assert np.array_equal(values, serving.quantize(best, "q4_0").dequantize())
    assert not np.array_equal(values, serving.quantize(high, "q4_0").dequantize())


@pytest.mark.slow
def test_a_change_far_below_bfloat16s_last_place_survives_on_average(tmp_path):
    """DPO moves weights so little. Both the rounded ones and the others must keep the change."""
    shape = {"width": 256, "mlp_width": 1024, "layers": 1}
    base = str(served_models.publish(tmp_path / "base", **shape))
    published, rng = runs.saved_weights(base), np.random.default_rng(0)
    change = {k: 2.0**-10 * x * rng.choice([-1, 1], x.shape) for k, x in published.items()}
    tuned = {k: lazy.as_lazy((x + change[k]).astype("f4")) for k, x in published.items()}
    run = Run("fp32", model=origins.read(base).run.model, seq_len=16, init_from=base)
    rounding = served.rounding(run, "fp8")
    before = served.read(base, rounding).values()
    after = served.from_held(origins.Held(run, tuned, {}), rounding).values()
    for name in ("blocks/mlp/up/kernel", "embed/embedding"):
        moved = after[name].whole() - before[name].whole()
        assert np.vdot(moved, change[name]) / np.vdot(change[name], change[name]) == pytest.approx(
            1, abs=0.2
        )


def test_a_run_is_refused_if_no_file_holds_its_formats():
    policy = policies.Policy(serving="q4_0", overrides={"down": {"serving": "fp8"}})
    with pytest.raises(UserError, match="no file holds"):
        export.check(Run(policy, model=served_models.config_of("llama"), seq_len=16))
