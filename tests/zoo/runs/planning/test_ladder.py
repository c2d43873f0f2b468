import pytest

import policies
from zoo import config
from zoo.runs.planning import ladder

BLOCKS = ["collage_8bit", "collage_6byte", "collage_5byte"]


def tried(policy, **keys):
    return ladder.narrower(config.resolve("llama_collage", {"policy": policy, **keys}))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fp32", ["mixed_bf16", "collage_plus", *BLOCKS]),
        ("mixed_fp16", ["collage_plus", *BLOCKS]),
        ("bf16", BLOCKS),
        ("collage_8bit", BLOCKS[1:]),
        ("collage_scalify", BLOCKS),
        ("collage_int8", [f"{name}(fp8=int8_rotated)" for name in BLOCKS]),
        ("collage_5byte", []),
    ],
)
def test_only_smaller_storage_is_tried_and_then_fp8_activations(policy, expected):
    *narrower, last = tried(policy)
    assert list(map(ladder.label, narrower)) == expected
    assert last == [policies.get(policy), *narrower][-1].replace(saved_activations="float8")


def test_the_other_fields_are_kept():
    fields = {"saved_activations": "float8", "overrides": {"head": {"param_dtype": "float32"}}}
    own, expected = (policies.get(name).replace(**fields) for name in BLOCKS[1:])
    assert tried(own.to_json()) == [expected]
    assert ladder.label(expected) == "collage_5byte(overrides=..., saved_activations=float8)"


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("collage_plus", ["collage_plus(frozen=bfloat16)", "collage_plus(frozen=int8)"]),
        ("scalify_fp8", ["scalify_fp8(frozen=bfloat16)"]),
    ],
)
def test_beside_adapters_only_the_frozen_weights_are_narrowed(policy, expected):
    if policy == "collage_plus":
        expected = [*expected, "collage_qlora", "collage_qlora(saved_activations=float8)"]
    assert list(map(ladder.label, tried(policy, **{"lora.rank": "4"}))) == expected
