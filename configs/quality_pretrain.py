"""The quality benchmark's pretraining run, for `compare`. Give it a text as data.source."""

from ml_collections import ConfigDict

import policies
from policies import Fp8
from zoo.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.update(steps=2000, batch_size=16, seq_len=64, log_every=50, eval_every=250)
    config.update(eval_batches=128, sample_tokens=0)
    config.checkpoint.every = 1000
    config.model.update(layers=2, width=64, heads=2, positions="learned")
    config.optimizer.update(learning_rate=6e-4, b2=0.999, warmup_steps=100)
    variants: dict[str, dict[str, object]] = {
        f"paper_{variant}": {
            "policy": "bf16",
            "optimizer": {"name": "collage_adamw", "variant": variant},
        }
        for variant in ("light", "plus")
    }
    plus = policies.get("collage_plus")
    recipes = {
        "row": Fp8(granularity="row", attention=False),
        **{name: Fp8(scaling=name, attention=False) for name in ("delayed", "block", "propagate")},
        "everywhere": Fp8(),
    }
    for name, recipe in recipes.items():
        variants[f"collage_fp8_{name}"] = {"policy": plus.replace(fp8=recipe)}
    everywhere = policies.get("collage_scalify").replace(fp8=Fp8(scaling="propagate"))
    variants["collage_scalify_everywhere"] = {"policy": everywhere}
    variants["collage_6byte_release"] = {"policy": "collage_6byte", "gradient_release": True}
    for dtype in ("float32", "bfloat16"):
        variants[f"sum_{dtype}"] = {"policy": plus.replace(accumulation_dtype=dtype)}
    saved_in_fp8 = policies.get("mixed_bf16").replace(saved_activations="float8")
    variants["mixed_bf16_float8"] = {"policy": saved_in_fp8}
    config.variants = variants
    return config
