"""The models. They name no storage or compute dtype: a policy sets those."""

from collections.abc import Callable

from flax import nnx

from zoo.models.config import ModelConfig
from zoo.models.decoder import Cache, Decoder
from zoo.models.families.bert import BERT
from zoo.models.families.gpt import GPT
from zoo.models.families.llama import LLaMA
from zoo.models.families.roberta import RoBERTa

__all__ = ["BERT", "GPT", "Cache", "LLaMA", "Model", "ModelConfig", "RoBERTa", "build"]

Model = Decoder | BERT

FAMILIES: dict[str, Callable[[ModelConfig, nnx.Rngs], Model]] = {
    "gpt": GPT,
    "llama": LLaMA,
    "bert": BERT,
    "roberta": RoBERTa,
}


def build(config: ModelConfig, rngs: nnx.Rngs) -> Model:
    """A model with fresh float32 weights."""
    return FAMILIES[config.family](config, rngs)
