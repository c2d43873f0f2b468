"""The quality benchmark on a GPT of 3M parameters and the standard library, for `compare`."""

from zoo.config import ConfigDict, load


def get_config() -> ConfigDict:
    config = load("quality_pretrain")
    config.update(batch_size=4, seq_len=128, log_every=100, eval_every=500)
    config.checkpoint.update(every=250, keep=1)
    config.model.update(layers=4, width=256, heads=4)
    config.variants["collage_nvfp4_late"] = {"policy": "collage_nvfp4", "wide_forward_steps": 600}
    return config
