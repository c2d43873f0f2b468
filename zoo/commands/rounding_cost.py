"""The held-out loss before and after an export's rounding, measured as `evaluate` measures it."""

import gc
import types
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.commands import evaluate, flag
from zoo.errors import UserError
from zoo.models import sharding
from zoo.pretrained import loading, origins, room
from zoo.pretrained.served import Served
from zoo.runtime import memory


def measurement(name: str, values: flag.Values, overrides: flag.Overrides) -> evaluate.Measurement:
    """Reads the data. By default it takes as many batches as the run's own evaluations did."""
    origin = origins.read(name)
    if origin.published and "data.source" not in overrides:
        raise UserError("a published model has no held-out data")
    batches = origin.run.eval_batches if values.batches is None else values.batches
    given = {key: getattr(values, key) for key in ("tokenizer", "reference", "part")}
    flags: Any = types.SimpleNamespace(**given, batches=batches, policy=None)
    return evaluate.measurement(name, flags, overrides)


def losses(name: str, asked: evaluate.Measurement, served: Served) -> dict[str, float]:
    """The losses of the model `name` and of `served`. The two never share the device."""
    policy, found = asked.policy.without_serving, served.values()
    in_float32 = sum(4 * weight.like.size for weight in found.values())
    if not room.fits(in_float32 // 2, asked.run, asked.tokens):
        raise UserError("the model is too large for this device")

    def loss_of(model: Any) -> tuple[float, int]:
        """The model's loss, and the bytes of its weights."""
        evaluator = evaluate.evaluator_of(model, asked.run.task, sharding.one_device())
        arrays = nnx.state(model)
        size = sum(array.nbytes for array in jax.tree.leaves(arrays))
        return evaluator(arrays, batches).means["loss"], size

    with memory.as_user_error("measuring", "give it a smaller --config.batch_size"):
        batches = list(asked.batches(served.rounding if served.rounding.is_trained_for else None))
        before, size = loss_of(loading.for_inference(name, policy, True, asked.tokens))
        gc.collect()
        if size < in_float32:  # vLLM and `transformers` also compute with the values in bfloat16.
            found |= {key: found[key].astype(jnp.bfloat16) for key in served.rounding.formats}
        after, _ = loss_of(loading.with_weights(policy, served.rounding.config, found))
    return {"before": before, "after": after}
