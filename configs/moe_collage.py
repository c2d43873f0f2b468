"""A small byte-level mixture of experts under Collage, on Python's standard library."""

from zoo.config import ConfigDict, defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.model.update(family="qwen3_moe", kv_heads=2)
    config.model.update(experts=8, active_experts=2, expert_width=64, balance_loss=0.01)
    return config
