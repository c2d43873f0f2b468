"""The quality benchmark on a mixture of experts of 1M parameters, for `compare`."""

from zoo.config import ConfigDict, load


def get_config() -> ConfigDict:
    config = load("quality_3m")
    config.update(eval_every=1000)
    config.checkpoint.every = 1000
    config.model.update(family="qwen3_moe", positions="rotary", layers=2, width=128, heads=4)
    config.model.update(experts=8, active_experts=2, expert_width=128, balance_loss=0.01)
    return config
