"""A model in training, described as a saved run would be, so that it is exported as one."""

from typing import Any

from flax import nnx

import policies
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import ModelConfig, lazy, lora, weights
from zoo.pretrained import loading, origins
from zoo.state import State, StateSpec


def run_of(model: Any, policy: policies.Policy) -> Run:
    """The keys of a run that trains `model` under `policy`, as far as an export reads them."""
    if not isinstance(config := getattr(model, "config", None), ModelConfig):
        raise UserError("only the zoo's models can be exported; save trainer.state with Orbax")
    adapters: dict[str, Any] = {}
    for _, node in nnx.iter_graph(model):
        if isinstance(node, lora.Adapter):
            adapters |= {"rank": (rank := node.a.shape[-1]), "alpha": node.scale * rank}
        elif isinstance(node, lora.Rows):
            adapters["tokens"] = node.ids
    # A trainer is given its first weights, which may have been published in bfloat16.
    start = loading.source_of(model) or "the given model"
    return Run(policy, model=config, seq_len=0, init_from=start, lora=lora.LoraConfig(**adapters))


def source_of(model: Any, tokenizer: str) -> str:
    """The model that `model` was loaded from. If that is gone, a `tokenizer` must stand in."""
    try:
        if source := loading.source_of(model):
            origins.read(source)
    except UserError as error:
        if tokenizer:
            return ""
        raise UserError(
            f"the export takes its tokenizer from {source}, which can't be read ({error}); "
            "put it back, or give tokenizer="
        ) from error
    return source


def held(run: Run, spec: StateSpec, state: State, as_computed: bool) -> origins.Held:
    """The weights in `state`. With `as_computed`, they are without their low words."""
    found = spec.held_weights(state, spec.settings.policy if as_computed else None)
    high = {key: lazy.as_lazy(state[f"model/{key}"]) for key in found if f"model/{key}" in state}
    found, high = (weights.regrouped(each, run.model) for each in (found, high))
    return origins.Held(run, found, high)
