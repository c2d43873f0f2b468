"""What Gemma 4 and gpt-oss have that the tables of all families don't check."""

import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from tests.zoo.models.make_reference import FOLDER, inputs, settings
from tests.zoo.pretrained.test_huggingface import assert_same_weights, changed
from zoo.errors import UserError
from zoo.models import Cache, ModelConfig, lazy, weights
from zoo.pretrained import huggingface, narrowing
from zoo.pretrained.huggingface import configs

E2B = {
    "model_type": "gemma4",
    "text_config": {
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
}


def read(name, model_type, **keys):
    return configs.read({"model_type": model_type, **settings(name), **keys})


@pytest.mark.slow
def test_e2b_has_the_size_that_transformers_counts_and_caches_only_its_own_keys():
    config = configs.read(E2B)
    assert sum(map(math.prod, weights.shapes(config).values())) == 4_628_569_379
    cache = jax.eval_shape(lambda: Cache.empty(config, 1, 1))
    assert sum(x.size for x in jax.tree.leaves(cache.layers)) == 2 * (12 * 256 + 3 * 512)


def test_the_keys_and_values_of_layers_that_share_them_are_passed_over(tmp_path):
    def with_keys(layer):
        return lambda found: found | {f"model.layers.{layer}.self_attn.k_proj.weight": np.ones(1)}

    assert_same_weights(changed("gemma4", tmp_path / "a", with_keys(4)), "gemma4")
    with pytest.raises(UserError, match=r"layers\.8\.self_attn\.k_proj"):
        huggingface.Published(changed("gemma4", tmp_path / "b", with_keys(8))).weights()


@pytest.mark.parametrize(
    "keys",
    [
        {"per_layer_config": {"0": {"head_dim": 8}}},
        {"per_layer_config": {"7": {"head_dim": 8}}},
        {"per_layer_config": {str(n): {"intermediate_size": 8} for n in (1, 3, 5, 7)}},
        {"use_bidirectional_attention": "all"},
        {"vocab_size_per_layer_input": 16},
        {"attention_bias": True},
    ],
    ids=str,
)
def test_what_gemma_4_lacks_here_is_refused_by_name(keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        read("gemma4", "gemma4_text", **keys)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"kv_shared_layers": 1}, "earlier layer of each kind"),
        ({"kv_shared_layers": 5}, "earlier layer of each kind"),
        ({"double_wide_mlp": True}, "needs model.kv_shared_layers"),
        ({"global_kv_heads": 3}, "global_kv_heads=3 must divide"),
        ({"global_head_dim": 7}, "global_head_dim=7 must be even"),
        ({"layers": 3}, "must end on a global layer"),
    ],
)
def test_shapes_that_cannot_be_built_or_exported_are_refused(keys, named):
    with pytest.raises(UserError, match=named):
        config = ModelConfig(family="gemma4", window=4, layer_pattern="LG", **keys)
        configs.write(config.completed(32, 8))


def test_gpt_oss_has_its_large_balance_loss_only_where_transformers_adds_it():
    keys = {"router_aux_loss_coef": 0.9}
    assert read("gpt_oss", "gpt_oss", **keys).balance_weight == 0.001
    assert read("gpt_oss", "gpt_oss", **keys, output_router_logits=True).balance_weight == 0.9


@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "gpt_oss"])
def test_only_the_dense_layers_and_experts_are_frozen_in_nf4(name):
    model = weights.abstract(huggingface.Published(str(FOLDER / name)).config)
    frozen = jax.eval_shape(policies.get("collage_qlora").freeze, nnx.state(model))
    wide = {key for key, x in weights.by_name(frozen).items() if key in weights.parameters(model)}
    matrices = {key for key in weights.parameters(model) if key.endswith("/kernel")}
    spared = {key for key in matrices if "router" in key or key.startswith("head")}
    assert wide == weights.parameters(model).keys() - matrices | spared


def test_dither_leaves_the_layers_scalars_alone():
    source = huggingface.Published(str(FOLDER / "gemma4_moe")).weights()
    names = ("blocks/0:1_of_2/scale", "final_norm/scale")
    published = {name: source[name].astype("bfloat16") for name in names}
    in_a_run = {n: narrowing.dithered(lazy.as_lazy(x), 0, n).whole() for n, x in published.items()}
    policy = policies.get("mixed_bf16")
    tx = policy.wrap(optax.sgd(1))
    state = policies.TrainState.create(apply_fn=None, params=published, tx=tx)
    for found in (in_a_run, state.params, policies.dither(published)):
        assert [np.all(found[name] == published[name]) for name in names] == [True, False]


@pytest.mark.slow
def test_shared_keys_are_read_from_the_cache_of_a_layer_with_another_dtype():
    source, prompt = huggingface.Published(str(FOLDER / "gemma4")), inputs(False)["tokens"][:1]
    wide = policies.Override("blocks/4:", compute_dtype="float32")
    model = weights.into_model(source.config, source.weights())
    model = policies.get("mixed_bf16").replace(overrides=(wide,)).apply(model)
    (written,) = zoo.generate(model, [prompt[0, :4].tolist()], tokens=5, temperature=0)
    text = np.r_[prompt[0, :4], written][None]
    logits = np.float32(nnx.jit(lambda model: model(text))(model))[0, 3:-1]
    assert (logits.max(-1) - logits[np.arange(len(written)), written]).max() < 0.05
