"""The held-out loss before and after an export's rounding, measured as `evaluate` measures it."""

import gc
import types
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.commands import evaluate, flag
from zoo.data import Batch
from zoo.errors import UserError
from zoo.models import sharding
from zoo.pretrained import loading, origins, room
from zoo.pretrained.served import Served
from zoo.runtime import memory

_BATCHES = 4  # Both models read the same ones, so a few give a steady difference.


def measurement(name: str, values: flag.Values, overrides: flag.Overrides) -> evaluate.Measurement:
    """Reads the data. Of the run's own, it takes as many batches as its evaluations did."""
    origin, is_named = origins.read(name), "data.source" in overrides
    if origin.published and not is_named:
        raise UserError("a published model has no held-out data")
    if (batches := values.batches) is None:
        batches = _BATCHES if is_named else origin.run.eval_batches
    given = {key: getattr(values, key) for key in ("tokenizer", "reference", "part")}
    flags: Any = types.SimpleNamespace(**given, batches=batches, policy=None)
    return evaluate.measurement(name, flags, overrides)


def losses(name: str, asked: evaluate.Measurement, served: Served) -> dict[str, float]:
    """The losses of the model `name` and of `served`. The two never share the device."""
    policy, found = asked.policy.without_serving, served.values()
    in_float32 = sum(4 * weight.like.size for weight in found.values())
    if not room.fits(in_float32 // 2, asked.run, asked.tokens):
        raise UserError("the model is too large for this device")

    def loss_of(batches: Iterable[Batch], model: Any) -> tuple[float, int]:
        """The model's loss, and the bytes of its weights."""
        evaluator = evaluate.evaluator_of(model, asked.run.task, sharding.one_device())
        arrays = nnx.state(model)
        size = sum(array.nbytes for array in jax.tree.leaves(arrays))
        return evaluator(arrays, batches).means["loss"], size

    # For pairs, reading the batches loads the reference, which must be gone before the model comes.
    with memory.as_user_error("measuring", "give it a smaller --config.batch_size"):
        batches = asked.batches(None)
        before, size = loss_of(batches, loading.for_inference(name, policy, True, asked.tokens))
        gc.collect()
        if size < in_float32:  # vLLM and `transformers` also compute with the values in bfloat16.
            found |= {key: found[key].astype(jnp.bfloat16) for key in served.rounding.formats}
        batches = asked.batches(served.rounding if served.rounding.formats else None)
        after, _ = loss_of(batches, loading.with_weights(policy, served.rounding.config, found))
    return {"before": before, "after": after}
