"""A new run that starts from a trained model: its shape, its tokenizer and its weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import policies
from policies.numerics import is_frozen
from zoo.checkpoints import store, workdir
from zoo.config import Run
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import ModelConfig, lora, weights
from zoo.models.config import TRAINING_KEYS
from zoo.pretrained import origins
from zoo.runtime import hosts
from zoo.training import frozen
from zoo.training.step import Trainer

_HEAD_KEYS = ("next_sentence", "labels", "pooling")  # these may differ from the trained model's


def with_model(run: Run, folder: str = "") -> Run:
    """`run` with the model's shape and the tokenizer taken from `init_from`, if that is set."""
    if not run.init_from:
        return run
    try:
        origin = origins.read(run.init_from)
    except UserError:
        if not (folder and store.steps(workdir.absolute(folder) / workdir.CHECKPOINTS)):
            raise
        origin = origins.read(folder)  # a run with its own checkpoint no longer needs `init_from`
    shape = _shape(run, origin.run.model)
    return _with_tokenizer(run, origin).updated({"model": shape})


def with_tokenizer(run: Run) -> Run:
    return _with_tokenizer(run, origins.read(run.init_from)) if run.init_from else run


def first_weights(
    trainer: Trainer, say: Callable[[str], None] = lambda _: None, narrow: bool = False
) -> weights.Weights | None:
    """The float32 weights of `init_from`, sharded on the mesh; None if that isn't set.

    A head that they lack is newly initialized. Frozen weights get their format, and the others are
    dithered if the run asks for that. With `narrow`, weights that bfloat16 holds exactly are left
    in it for `Trainer.start` to dither, so that a device never holds the model in float32.
    Adapters come too if the run goes on with them, and are merged otherwise.
    """
    run = trainer.run
    if not run.init_from:
        return None
    with hosts.together():
        origin = origins.read(run.init_from)
    if not origin.tokenizer and run.data.tokenizer == tokenizers.BYTES:
        say(f"warning: {run.init_from} has no tokenizer, so any text is read as bytes")
    found = _held_weights(origin, trainer)
    adapters, goes_on = lora.scaled(found, origin.run.lora), run.takes_adapters_of(origin.run)
    if adapters:
        say(_adapters_note(run, origin.run))
    first, fresh = weights.transfer(found, origin.run.model, run.model, run.seed)
    taken = {name for name in first if first[name] is found.get(name)}
    del found  # so that each tensor is freed as its dithered copy replaces it
    if stuck := sorted(set(trainer.frozen) & set(first) - taken):
        raise UserError(f"{run.init_from} has no {stuck[0]}, so it can't be frozen; train it first")
    if fresh:
        say(f"Not from {run.init_from}, so starting afresh: {', '.join(fresh)}")
    # The largest first, while the device still has room to widen them.
    for name in sorted(first, key=lambda name: -math.prod(first[name].shape)):
        if not goes_on and (pair := lora.factors(adapters, name)):
            first[name] = lora.merge(first[name], *pair)
        place = frozen.loaded if name in trainer.frozen else _placed
        first[name] = place(trainer, name, first[name])
        if narrow and name in taken and _stays_bfloat16(trainer, name, first[name]):
            first[name] = jax.block_until_ready(first[name].astype("bfloat16"))
        elif name in taken and run.dithers(name):
            first.update(jax.block_until_ready(policies.dither({name: first[name]}, run.seed)))
    return first | adapters if goes_on else first


def _held_weights(origin: origins.Origin, trainer: Trainer) -> weights.Weights:
    """A published model's weights are unread yet, and a run's frozen ones are still narrow."""
    if origin.published:
        with hosts.together():
            return origin.published.lazy_weights()
    spec, state = origins.load(trainer.run.init_from, trainer.mesh, weights_only=True)
    return spec.held_weights(state)


def _adapters_note(run: Run, source: Run) -> str:
    if run.takes_adapters_of(source):
        return f"Going on with the adapters of {run.init_from}"
    merged = f"the adapters of {run.init_from} are merged into its weights"
    if run.policy == policies.get("fp32"):
        return f"To start, {merged}"
    return (
        f"warning: {merged}, and rounding those may undo a small fine-tune; to go on with the "
        f"adapters, keep its policy, its freeze, lora.rank={source.lora.rank} and "
        f"lora.targets={','.join(source.lora.targets)}"
    )


def _shape(run: Run, source: ModelConfig) -> dict[str, Any]:
    """The `model.*` keys taken from `source`. Refuses one that the run has set differently."""
    shape = {k: v for k, v in dataclasses.asdict(source).items() if k not in TRAINING_KEYS}
    for key in shape:
        asked, theirs = getattr(run.model, key), source.resolved(key)
        if key not in _HEAD_KEYS and asked not in (getattr(ModelConfig, key), theirs):
            raise run.model.error(key, f"isn't the {theirs!r} of {run.init_from}; leave it out")
    shape["next_sentence"] &= run.model.next_sentence
    for key in ("labels", "pooling"):
        shape[key] = getattr(run.model, key) or shape[key]
    return shape


def _with_tokenizer(run: Run, origin: origins.Origin) -> Run:
    if not (own := origin.tokenizer):
        return run
    asked = run.data.tokenizer
    if asked not in (tokenizers.BYTES, own) and (
        tokenizers.load(asked).digest != tokenizers.load(own).digest
    ):
        raise run.data.error("tokenizer", f"isn't the one that {run.init_from} has; leave it out")
    return run.updated({"data": {"tokenizer": own}})


def _stays_bfloat16(trainer: Trainer, name: str, weight: Any) -> bool:
    """Whether a trained weight's values are bfloat16's, and the run holds it in that dtype."""
    held = None if name in trainer.frozen else trainer.shapes.get(f"model/{name}")
    return bool(held and held.dtype == "bfloat16" and _is_bfloat16(weight))


@jax.jit
def _is_bfloat16(weight: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(weight, "uint32")
    is_subnormal = (bits & 0x7F800000 == 0) & (bits << 1 != 0)  # a cast may flush these
    return ((bits & 0xFFFF == 0) & ~is_subnormal).all()


def _placed(trainer: Trainer, name: str, weight: Any) -> jax.Array:
    sharding = trainer.weight_shardings[name]
    if isinstance(weight, jax.Array) or is_frozen(weight):
        return jax.device_put(jnp.asarray(weight, jnp.float32), sharding)
    # A published weight is read here, so a host gets only the parts that its devices hold.
    return jax.make_array_from_callback(weight.shape, sharding, weight.__getitem__)
