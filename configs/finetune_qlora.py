"""Fine-tunes LoRA adapters on a chat model that is frozen in NF4. Give it data.source."""

import policies
from zoo.config import ConfigDict, load


def get_config() -> ConfigDict:
    config = load("finetune_chat")
    config.policy = "collage_qlora"
    config.lora.update(rank=16, alpha=32.0)
    config.optimizer.learning_rate = 2e-4
    fields = policies.get(config.policy).to_dict()
    config.variants = {
        f"lora_{x}": {"policy": fields | {"frozen": x}} for x in ("bfloat16", "int8")
    }
    if config.serving:  # A served file would keep NF4's error, and add its own.
        config.policy = policies.get(config.policy).replace(frozen="int8").name
    return config
