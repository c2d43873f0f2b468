import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import pytest

import policies
from policies import Formats, Override, Policy, PolicyError

BF16 = {"param_dtype": "bfloat16", "compute_dtype": "bfloat16"}
PLUS = {"weights": "bfloat16_pair", "first_moment": "bfloat16", "second_moment": "bfloat16_pair"}


@pytest.mark.parametrize("name", policies.names())
def test_presets_round_trip_through_json_and_know_their_name(name):
    assert Policy.from_json(policies.get(name).to_json()).name == name


def test_a_custom_policy_round_trips_and_hashes():
    policy = Policy(
        param_dtype=jnp.bfloat16,
        optimizer=PLUS,
        overrides={"embed": {"param_dtype": jnp.float32}, "head": {"compute_dtype": "float32"}},
    )
    assert policy.optimizer == Formats(**PLUS)
    assert policy.overrides[0] == Override("embed", param_dtype="float32")
    assert {Policy.from_json(policy.to_json()), Policy.from_dict(policy.to_dict())} == {policy}


def test_a_policy_is_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Policy().param_dtype = "bfloat16"
    with pytest.raises(TypeError):
        Policy("bfloat16")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": "plus"}, "can't hold float32 weights"),
        ({"param_dtype": "float8_e4m3fn"}, "unknown param_dtype 'float8_e4m3fn'"),
        ({"compute_dtype": "bf16"}, "unknown compute_dtype 'bf16'"),
        ({"compute_dtype": None}, "unknown compute_dtype None"),
        ({**BF16, "optimizer": "pluss"}, "did you mean 'plus'"),
        ({"optimizer": PLUS}, "needs param_dtype='bfloat16'"),
        ({**BF16, "optimizer": {**PLUS, "first_moment": "uint8_block"}}, "only second_moment"),
        ({**BF16, "optimizer": {"weights": "bfloat16"}}, "needs the field 'first_moment'"),
        ({"param_dtype": "float16"}, "would underflow"),
        ({"scaling": "dynamic"}, "unknown scaling"),
        ({"overrides": {"head": {"optimizer": "plus"}}}, "can't hold float32 weights"),
        ({"overrides": {"head": {}}}, "sets nothing"),
        ({"overrides": {"head": "float32"}}, "mapping of its fields"),
        ({"dtype": "bfloat16"}, "unknown Policy field 'dtype'"),
    ],
)
def test_impossible_policies_are_refused(fields, message):
    with pytest.raises(PolicyError, match=message):
        Policy.from_dict(fields)


def test_an_unknown_preset_suggests_the_nearest():
    with pytest.raises(PolicyError, match="did you mean 'collage_plus'"):
        policies.get("colage_plus")


def test_patterns_match_whole_components_and_later_overrides_win():
    policy = policies.get("collage_plus").replace(
        overrides=[
            Override("mlp", param_dtype="float32"),
            Override("1/mlp", param_dtype="bfloat16"),
        ]
    )
    assert policy.at("blocks/0/mlp/kernel").formats.weights == "float32"
    assert policy.at("blocks/1/mlp/kernel").formats.weights == "bfloat16"
    assert policy.at("blocks/0/mlp_norm/scale").formats.weights == "bfloat16_pair_stochastic"


def test_importing_policies_loads_none_of_the_training_stack():
    code = "import sys, policies; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    stack = {"zoo", "orbax", "grain", "tensorflow_datasets", "tensorboardX", "ml_collections"}
    assert "policies" in loaded.stdout.split()
    assert not stack & set(loaded.stdout.split())
