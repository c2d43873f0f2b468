"""Overrides that name a depth, and the stacks that are cut for them."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import policies
import zoo
from policies.extend import paths
from tests.helpers import bits, equations, operand_dtypes, relative_error
from tests.zoo import publishing, runs
from tests.zoo.models.make_reference import FOLDER, inputs
from zoo import models
from zoo.commands import main
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import lazy, lora, weights
from zoo.models.layers.attention import Context
from zoo.models.layers.masks import Mask
from zoo.pretrained import huggingface
from zoo.pretrained.huggingface import adapter
from zoo.runs import utilization

TOKENS = np.random.default_rng(0).integers(3, 32, (2, 8))
WIDE, NARROW = {"compute_dtype": "float32"}, {"compute_dtype": "bfloat16"}


def shape(family="llama", layers=6, **keys):
    return models.ModelConfig(family, layers, width=16, heads=2, **keys).completed(32, 8)


def drawn(config):
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(0, 0.2, size) + name.endswith("scale")).astype("f4")
        for name, size in weights.shapes(config).items()
    }


def under(preset, overrides):
    return policies.get(preset).replace(overrides=overrides)


def logits(model):
    return np.float32(jax.jit(lambda model: model(TOKENS))(model))


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("blocks/-4:", "blocks/8:12_of_12/mlp/up/kernel", True),
        ("blocks/-4:", "blocks/0:8_of_12/mlp/up/kernel", False),
        ("blocks/-1/mlp", "blocks/11:12_of_12/attention/out/kernel", False),
        ("blocks/1::2", "body/blocks/1:12:2_of_12/mlp", True),
        ("blocks/mlp", "blocks/0:8_of_12/mlp/up/kernel", True),
        ("*12", "blocks/0:8_of_12/mlp/up/kernel", False),
        ("blocks/0", "blocks/mlp/up/kernel", False),
        ("blocks/2:6/mlp", "blocks/5/mlp/kernel", True),
        ("blocks/2:6/mlp", "blocks/6/mlp/kernel", False),
        ("blocks/2:-1", "blocks/5/mlp/kernel", False),
    ],
)
def test_what_a_depth_matches(pattern, name, expected):
    assert paths.matches(pattern, name) == expected


@pytest.mark.parametrize(
    ("family", "pattern", "expected"),
    [
        ("llama", "blocks/0", [(1, 9), (5, 0)]),
        ("llama", "blocks/-1/mlp", [(5, 0), (1, 3)]),
        ("llama", "blocks/::2", [(3, 9)]),
        ("bert", "blocks/-4:", [(2, 0), (4, 8)]),
        ("modernbert", "blocks/2:5", [(2, 0), (3, 9), (1, 0)]),
    ],
)
def test_the_named_layers_multiply_in_their_own_dtype(family, pattern, expected):
    """Each pair is a scan's length, and the number of float32 matmuls in its body."""
    policy = under("mixed_bf16", {pattern: WIDE})
    traced = jax.make_jaxpr(lambda model: policy.apply(model)(TOKENS))
    scans = [e for e in equations(traced(weights.abstract(shape(family)))) if "length" in e.params]
    wide = [operand_dtypes(e.params["jaxpr"]).count(("float32", "float32")) for e in scans]
    assert list(zip((e.params["length"] for e in scans), wide, strict=True)) == expected


class Unrolled(nnx.Module):
    """A decoder's layers as a list, so that an override reaches one by its plain path."""

    def __init__(self, model):
        self.embed, self.final_norm, self.head = model.embed, model.final_norm, model.head
        layers = range(model.config.layers)
        self.blocks = nnx.List(jax.tree.map(lambda x, n=n: x[n], model.blocks) for n in layers)

    def __call__(self, tokens):
        x, indices = self.embed(tokens), jax.numpy.arange(tokens.shape[1])
        for block in self.blocks:
            x = block(x, None, Context(indices, indices, Mask(causal=True)), None)[0]
        return self.head(self.final_norm(x), self.embed)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("mixed_bf16", {"blocks/2:": WIDE}),
        ("fp32", {"blocks/0/attention": NARROW, "blocks/2:4/mlp": {"fp8": {}}}),
    ],
)
def test_a_depth_does_what_it_does_on_an_unrolled_model(preset, overrides):
    model, policy = (
        weights.into_model(config := shape(layers=4), drawn(config)),
        under(preset, overrides),
    )
    expected = logits(policy.apply(Unrolled(model)))
    assert relative_error(logits(policy.apply(model)), expected) < 1e-6
    assert relative_error(logits(policies.get(preset).apply(model)), expected) > 1e-3


def test_the_residual_stream_has_each_stacks_dtype():
    policy = under("mixed_fp16", {"blocks/1:3": WIDE})
    traced = jax.make_jaxpr(lambda model: policy.apply(model)(TOKENS))(weights.abstract(shape()))
    carried = [e.outvars[0].aval.dtype for e in equations(traced) if e.primitive.name == "scan"]
    assert carried == ["float16", "float32", "float16"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "modernbert"])
def test_cutting_changes_no_first_weight_no_dropout_and_no_window(family):
    whole = shape(family, 5, window=3, layer_pattern="LG", dropout=0.2, remat="full")
    cut = dataclasses.replace(whole, depths=("0", "1::2"))

    def first_weights_and_logits(config):
        model = models.build(config, nnx.Rngs(0))
        lora.adapt(model, lora.LoraConfig(rank=2, targets="up,query"), jax.random.key(1))
        return weights.parameters(model), model(TOKENS, key=jax.random.key(2))

    run = jax.jit(first_weights_and_logits, static_argnums=0)
    (expected_weights, expected), (found_weights, found) = run(whole), run(cut)
    found_weights = lazy.read_all(weights.regrouped(found_weights, whole))
    assert len(weights.abstract(cut).blocks) == 3
    assert sorted(found_weights) == list(expected_weights)
    for name, weight in expected_weights.items():  # XLA may scale a draw in another order.
        np.testing.assert_allclose(found_weights[name], weight, rtol=1e-6)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_storage_follows_a_depth():
    overrides = {
        "blocks/0": {"param_dtype": "float32"},
        "blocks/-2:": {"optimizer": "stochastic", "frozen": "int8"},
    }
    policy = under("collage_qlora", overrides).replace(optimizer="plus")
    prepared, optimizer = nnx.eval_shape(
        lambda model: policy.prepare(model, optax.adam(1), wrt=nnx.PathContains("mlp")),
        weights.abstract(shape()),
    )
    moments, found = optimizer.opt_state.inner[0].nu["blocks"], {}
    for name, stack in prepared.blocks.items():
        trained, moment = stack.mlp.up.kernel, paths.unbox(moments[name]["mlp"]["up"]["kernel"])
        held = moment.format.name if hasattr(moment, "format") and moment.format else moment.dtype
        found[name] = len(trained), trained.dtype, held, stack.attention.out.kernel.format
    assert found == {
        "0:1_of_6": (1, "float32", "float32", "nf4"),
        "1:4_of_6": (3, "bfloat16", "bfloat16_pair", "nf4"),
        "4:6_of_6": (2, "bfloat16", "bfloat16_stochastic", "int8"),
    }


@pytest.mark.parametrize("depth", ["6", "-7", "2:9", "4:2"])
def test_a_depth_that_the_model_lacks_is_refused(depth):
    with pytest.raises(policies.PolicyError, match=f"depth '{depth}'.*layers are 0 to 5"):
        under("bf16", {f"blocks/{depth}": WIDE}).apply(weights.abstract(shape()))


def test_a_depth_never_takes_part_of_a_stack_in_silence():
    forward = under("bf16", {"blocks/:3": WIDE}).transform(lambda model: model(TOKENS))
    with pytest.raises(policies.PolicyError, match="only some layers of the stack 1:6_of_6"):
        jax.eval_shape(forward, weights.abstract(shape(depths=("0",))))


def test_a_run_derives_its_depths_and_has_no_key_for_them():
    run = Run(policy=under("bf16", {"blocks/-1/mlp": WIDE, "head/0": WIDE}), freeze="blocks/:2")
    assert run.model.depths == ("-1", ":2") and "model.depths" not in run.by_key()
    assert run.updated({"policy": "bf16", "freeze": ""}).model == Run().model
    with pytest.raises(UserError, match="unknown config key"):
        run.updated({"model": {"depths": ["0"]}})
    whole, cut = shape(), shape(depths=run.model.depths)
    assert utilization.flops_per_token(cut, 8) == utilization.flops_per_token(whole, 8)


@pytest.mark.parametrize("name", ["gpt2", "modernbert"])
def test_a_cut_model_is_written_under_the_usual_names(name, tmp_path):
    """GPT-2 fuses three of our layers, and ModernBERT's first layer has names of its own."""
    whole = huggingface.Published(str(FOLDER / name)).config
    adapted = nnx.eval_shape(
        lambda model: lora.adapt(model, lora.LoraConfig(rank=2), jax.random.key(0)),
        weights.abstract(whole),
    )
    rng = np.random.default_rng(0)
    given = {n: rng.random(x.shape, "f4") for n, x in weights.parameters(adapted).items()}
    written = []
    for config in (whole, dataclasses.replace(whole, depths=("-1",))):
        (folder := tmp_path / str(len(written))).mkdir()
        held = lazy.read_all(weights.regrouped(given, config))
        publishing.write(folder, config, held, "float32", {})
        adapters = {name: weight for name, weight in held.items() if lora.is_adapter(name)}
        adapter.write(folder, config, lora.LoraConfig(rank=2), adapters, "float32", "base")
        written.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert not any(name.startswith("blocks/mlp") for name in held)
    assert written[0] == written[1] and len(written[0]) == 4


def test_a_family_of_several_stacks_reads_a_published_model(monkeypatch):
    whole = huggingface.Published(str(FOLDER / "llama")).weights()
    parts = models.Parts(models.layers.rms_norm, models.layers.GatedMLP, attention_bias=False)
    # The two layers are alike, but their `Parts` aren't equal.
    unequal = [parts, parts._replace(out_bias=False)]
    family = dataclasses.replace(
        models.FAMILIES["llama"], model=lambda config, rngs: models.Decoder(config, unequal, rngs)
    )
    monkeypatch.setitem(models.FAMILIES, "llama", family)
    found = huggingface.Published(str(FOLDER / "llama")).weights()
    assert len(found) == len(whole) + 9
    for layer, stack in enumerate(["0:1_of_2", "1:2_of_2"]):
        expected = whole["blocks/mlp/up/kernel"][layer : layer + 1]
        assert bits(found[f"blocks/{stack}/mlp/up/kernel"]) == bits(expected)


def test_unread_and_quantized_weights_are_cut_as_they_are():
    published = huggingface.Published(str(FOLDER / "gemma3"))
    whole, config = published.weights(), dataclasses.replace(published.config, depths=("0",))
    expected = whole["blocks/mlp/up/kernel"][1:]
    unread = weights.regrouped(published.lazy_weights(), config)["blocks/1:3_of_3/mlp/up/kernel"]
    assert unread.shape == expected.shape and bits(unread.whole()) == bits(expected)
    assert bits(unread.read(1)) == bits(expected[1:2])

    frozen = policies.get("collage_qlora").freeze({"w": whole["blocks/mlp/up/kernel"]})["w"]
    model = weights.into_model(published.config, whole | {"blocks/mlp/up/kernel": frozen})
    cut = under("fp32", {"blocks/0": NARROW}).apply(model).blocks["1:3_of_3"].mlp.up.kernel
    assert cut.format == "nf4" and bits(cut[...]) == bits(frozen[...][1:])


@pytest.mark.slow
def test_a_published_model_loads_and_generates_under_a_depth():
    model = zoo.from_pretrained(FOLDER / "gemma3", under("fp32", {"blocks/1": WIDE}))
    expected = safetensors.numpy.load_file(FOLDER / "gemma3" / "expected.safetensors")["logits"]
    found = nnx.jit(lambda model: model(**inputs(False)))(model)
    np.testing.assert_allclose(found, expected, atol=5e-5)
    whole, prompts = zoo.from_pretrained(FOLDER / "gemma3"), [[5, 9, 4], [7]]
    assert zoo.generate(model, prompts, 6) == zoo.generate(whole, prompts, 6)

    narrow = under("fp32", {"blocks/-1": NARROW}).apply(model)
    assert [x.keys.dtype for x in narrow.empty_cache(1, 4).layers.values()] == [
        "f4",
        "f4",
        "bfloat16",
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::policies.OffloadWarning")
def test_a_trainer_releases_offloads_and_measures_each_stack(tmp_path):
    model = weights.into_model(config := shape(layers=5), drawn(config))
    batch = {"inputs": TOKENS, "targets": TOKENS[::-1], "weights": np.ones((2, 8), "f4")}
    policy = under("fp32", {"blocks/0": WIDE, "blocks/1::2": WIDE})
    plain = zoo.Trainer(model, optax.sgd(0.1), policy="fp32", edq=True)
    options = {"gradient_release": True, "offload": "both", "mesh": {"fsdp": 2}}
    cut = zoo.Trainer(model, optax.sgd(0.1), policy=policy, edq=True, **options)
    expected, found = plain.step(batch)["layers"], cut.step(batch)["layers"]
    assert found.keys() == expected.keys() >= {"blocks/0", "blocks/4"}
    for layer, figures in expected.items():
        assert found[layer]["edq"] == pytest.approx(figures["edq"], rel=1e-4)
    cut.export(tmp_path / "out")
    exported = huggingface.Published(str(tmp_path / "out")).weights()
    assert relative_error(exported, weights.parameters(plain.model)) < 1e-6


def test_fp8_rates_name_each_layer_as_without_a_cut():
    def names(policy):
        def rates(model):
            prepared = policy.prepare(model, optax.sgd(1))
            return policies.fp8_rates(lambda model: model(TOKENS).mean(), *prepared)

        return set(jax.eval_shape(rates, weights.abstract(shape(layers=3))).tensors)

    whole = names(policies.get("collage_fp8"))
    spared = {name for name in whole if name.startswith("blocks/mlp") and "/0/" in name}
    assert len(spared) == 9
    assert names(under("collage_fp8", {"blocks/0/mlp": {"fp8": None}})) == whole - spared


@pytest.mark.slow
def test_every_command_takes_a_run_with_depths(tmp_path, capsys):
    """The second run starts from the first, is cut elsewhere, and adapts only its last layers."""
    text, first, second = (
        runs.write_text(tmp_path / "a.txt"),
        tmp_path / "first",
        tmp_path / "second",
    )
    policy = under("bf16", {"blocks/0": {"param_dtype": "float32"}})
    keys = runs.CHEAPEST | {"model__layers": 3, "policy": policy.to_json()}
    assert runs.train(first, text, **keys, steps=2) == 0
    assert runs.train(first, text, **keys, steps=4) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    state = runs.final_state(first)
    assert state["model/blocks/0:1_of_3/mlp/up/kernel"].dtype == "float32"
    assert state["model/blocks/1:3_of_3/mlp/up/kernel"].dtype == "bfloat16"

    assert main(["evaluate", f"--model={first}", "--json", "--batches=2"]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(runs.records(first)[-1]["eval_loss"], abs=1e-3)
    assert main(["sample", f"--model={first}", "--prompt=of", "--tokens=3"]) == 0
    assert main(["export", f"--model={first}", f"--output={tmp_path / 'first_out'}"]) == 0
    base = huggingface.Published(str(tmp_path / "first_out")).weights()
    stacks = [state[f"model/blocks/{name}/mlp/up/kernel"] for name in ("0:1_of_3", "1:3_of_3")]
    assert bits(base["blocks/mlp/up/kernel"]) == bits(np.concatenate(stacks, dtype="f4"))

    policy = under("collage_qlora", {"blocks/-1": {"frozen": "int8"}})
    keys |= {"policy": policy.to_json(), "lora__rank": 2, "lora__targets": "blocks/1:/mlp"}
    assert runs.train(second, text, **keys, init_from=first, steps=2) == 0
    assert runs.records(second)[0]["eval_loss"] == pytest.approx(loss, abs=0.05)
    assert main(["export", f"--model={second}", f"--output={tmp_path / 'second_out'}"]) == 0
    tuned = huggingface.Published(str(tmp_path / "second_out")).weights()
    moved = {name: (tuned[name] != base[name]).any(axis=-1).any(axis=-1) for name in base}
    assert moved["blocks/mlp/up/kernel"].tolist() == [False, True, True]
    assert not moved["blocks/attention/out/kernel"].any()

    # A third run has no depths, so its start merges stacks, and adapters that only some have.
    keys = runs.CHEAPEST | {"model__layers": 3, "optimizer__learning_rate": 0}
    assert runs.train(tmp_path / "third", text, **keys, init_from=second, steps=1) == 0
    found = runs.final_state(tmp_path / "third")
    assert relative_error({name: found[f"model/{name}"] for name in tuned}, tuned) < 1e-6
