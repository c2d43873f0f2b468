"""Fine-tunes LoRA adapters on a chat model that is frozen in NF4. Give it data.source."""

from ml_collections import ConfigDict

from zoo.config import load


def get_config() -> ConfigDict:
    config = load("finetune_chat")
    config.policy = "collage_qlora"
    config.lora.update(rank=16, alpha=32.0)
    config.optimizer.learning_rate = 2e-4
    halves = {"param_dtype": "bfloat16", "compute_dtype": "bfloat16", "optimizer": "plus"}
    config.variants = {
        f"lora_{x}": {"policy": halves | {"frozen": x}} for x in ("bfloat16", "int8")
    }
    return config
