"""`Trainer.export`, and its measure of what rounding costs."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

import policies
from policies.extend import paths
from zoo.errors import UserError
from zoo.models import ModelConfig, lazy, sharding, weights
from zoo.models.lazy import Lazy
from zoo.models.rounding import NONE
from zoo.pretrained import export, in_training, served
from zoo.runtime import memory
from zoo.state import State, StateSpec
from zoo.training.evaluation import Evaluator
from zoo.training.objective import Objective


def write(
    spec: StateSpec,
    state: State,
    objective: Objective,
    output: str,
    held_out: Sequence[Any],
    tokenizer: str,
    **settings: Any,
) -> dict[str, float]:
    """Exports the model in `state`. `settings` are those of `export.Export`."""
    run = in_training.run_of(spec.fresh, spec.settings.policy)
    source = in_training.source_of(spec.fresh, tokenizer)
    is_tuned = bool(state["step"])
    job = export.Export(output, run, source, tokenizer=tokenizer, is_tuned=is_tuned, **settings)
    held = in_training.held(run, spec, state, job.rounding.is_trained_for)
    rounded = served.from_held(held, job.rounding, job.dtype)
    job.write(rounded)
    for text in job.warnings:
        warnings.warn(text, stacklevel=3)
    if not held_out:
        return {}
    is_narrow = run.policy.compute_dtype == "bfloat16"
    policy = policies.get("bf16" if is_narrow else "fp32")
    wide = served.from_held(held, served.rounding(run, NONE), policy.param_dtype)
    try:
        with memory.as_user_error("measuring", "evaluate the export on its own"):
            losses = {
                key: _loss(policy, each.rounding.config, each.values(), spec, objective, held_out)
                for key, each in {"before": wide, "after": rounded}.items()
            }
    except UserError as error:
        warnings.warn(f"{output} is written, but not measured: {error}", stacklevel=3)
        return {}
    job.record(losses)
    return losses


def _loss(
    policy: policies.Policy,
    config: ModelConfig,
    found: Mapping[str, Lazy],
    spec: StateSpec,
    objective: Objective,
    batches: Sequence[Any],
) -> float:
    """The loss of a model with these weights. It lies on the mesh, as the gradients would."""
    model = nnx.eval_shape(policy.apply, weights.abstract(config))
    shapes = paths.by_name(sharding.sharded_shapes(spec.mesh, model))
    arrays = lazy.fill_all(shapes, {name: found[name] for name in shapes})
    graphdef, variables = nnx.split(weights.filled(model, arrays))
    evaluator = Evaluator(lambda x: nnx.merge(graphdef, x), objective, policy, spec.mesh)
    placed = jax.device_put(variables, sharding.variable_shardings(spec.mesh, model))
    return evaluator(placed, batches).means["loss"]
