"""The shape of Qwen3-30B-A3B, to plan or to train from scratch. The other settings are ours."""

from zoo.config import ConfigDict, load


def get_config() -> ConfigDict:
    config = load("gpt_6b7")
    config.model.update(family="qwen3_moe", layers=48, width=2048, vocabulary=151_936)
    config.model.update(heads=32, kv_heads=4, head_dim=128, mlp_width=6144)
    config.model.update(experts=128, active_experts=8, expert_width=768, renormalize_experts=True)
    config.model.update(max_length=40_960, norm_eps=1e-6, rotary_base=1_000_000.0)
    config.optimizer.learning_rate = 3e-4
    config.data.tokenizer = "Qwen/Qwen3-30B-A3B"  # `plan` doesn't load it
    return config
