"""The models. They name no storage or compute dtype: a policy sets those."""

from flax import nnx

from zoo.models.config import ModelConfig
from zoo.models.decoder import Cache, Decoder, Parts
from zoo.models.families.bert import BERT
from zoo.models.families.gpt import GPT
from zoo.models.families.llama import LLaMA
from zoo.models.families.roberta import RoBERTa
from zoo.models.family import FAMILIES, Architecture, Family

__all__ = [
    "BERT",
    "GPT",
    "Architecture",
    "Cache",
    "Decoder",
    "Family",
    "LLaMA",
    "Model",
    "ModelConfig",
    "Parts",
    "RoBERTa",
    "build",
    "register",
]

Model = Decoder | BERT
FAMILIES.register_package("zoo.models.families", "FAMILIES")


def build(config: ModelConfig, rngs: nnx.Rngs) -> Model:
    """A model with fresh float32 weights."""
    return config.traits.model(config, rngs)


def register(family: Family) -> None:
    FAMILIES.register(family)
