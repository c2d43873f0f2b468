"""The models. They name no storage or compute dtype: a policy sets those."""

from flax import nnx

from zoo.models.config import ModelConfig
from zoo.models.gpt import GPT

__all__ = ["GPT", "ModelConfig", "build"]


def build(config: ModelConfig, rngs: nnx.Rngs) -> GPT:
    """A model with fresh float32 weights."""
    return GPT(config, rngs)
