"""Loads a trained model or its tokenizer, from the Hugging Face Hub, a folder or a run."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import policies
from policies.extend import is_frozen, paths
from zoo import models
from zoo.config import objects
from zoo.config.run import Run
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import lazy, lora, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import bases, narrowing, origins, room, served
from zoo.runtime import terminal
from zoo.state import as_policy

_SOURCE = "pretrained_name"  # An export takes its tokenizer from the model of this name.


def from_pretrained(
    name: str | os.PathLike[str],
    policy: Any = "fp32",
    *,
    labels: Sequence[str] = (),
    seed: int = 0,
    serving: Any = None,
) -> models.Model:
    """Loads a trained model a layer at a time, ready to call under a precision policy.

    Args:
      name: a Hugging Face name or folder, a run's workdir, or one of its checkpoints.
      policy: a `Policy` or a preset's name. To train, load under `fp32` and call
        `policy.prepare`, so that the low words keep the bits that rounding would drop.
      labels: class names, which make an encoder a classifier. It gets a new head, unless it has
        one for these classes.
      seed: seeds that new head.
      serving: a served format, or a `Policy` that has some, to get the weights that such a file
        would hold; or "none" for the unrounded ones, as to train them further. By default a run
        is rounded as it was trained, unless `policy` has `serving` and so rounds at each call.

    Returns:
      The model, with `policy` applied. Under a run's own policy, it has the weights that the run
        computed with. Under a policy that quantizes no frozen weights, a QLoRA run has those of its
        base model, as its export has. A run's adapters are merged only under `fp32`. A weight that
        was published quantized is a `FrozenArray`, which `policy.prepare` widens if it trains.

    Examples:
      >>> import zoo
      >>> model = zoo.from_pretrained("openai-community/gpt2", "bf16")  # doctest: +SKIP
      >>> model.config.layers  # doctest: +SKIP
      12

      A name that stands for no model is an error:

      >>> zoo.from_pretrained("./no-such-run")
      Traceback (most recent call last):
      zoo.errors.UserError: ./no-such-run holds no checkpoint; ...
    """
    name, policy = os.fspath(name), as_policy(policy)
    run = origins.read(name).run
    if serving:
        policy = policy.without_serving
    if not policy.serves and (chosen := rounding_for(run, serving)):
        values = served.read(name, chosen).values()
        held = origins.Held(dataclasses.replace(run, model=chosen.config), values, {})
        model = _filled(policy, *_merged(name, held, labels, seed))
    else:
        model = _loaded(name, policy, labels, seed)
    setattr(model, _SOURCE, bases.from_anywhere(name))
    return model


def source_of(model: Any) -> str:
    """The name that `from_pretrained` loaded `model` by; empty for any other model."""
    return getattr(model, _SOURCE, "")


def for_inference(
    name: str, policy: policies.Policy, may_round: bool, tokens: int = 0
) -> models.Model:
    """As `from_pretrained` without rounding, in less memory where `policy` would widen weights.

    Weights that are stored in bfloat16 stay so, with any adapters apart, and are widened a layer at
    a time as the model runs. With `may_round`, the others are rounded too if they wouldn't fit
    beside a batch of this many `tokens`.
    """
    if policy.propagates or policy.param_dtype == policy.compute_dtype != "float32":
        return _loaded(name, policy, (), 0)
    run = origins.read(name).run
    stays_quantized = _asks_for_quantized(run, policy)
    held = _held(name, run, policy, stays_quantized)
    if run.quantized and not stays_quantized:
        need = room.size_of(held.weights)
        if may_round:
            need = min(need, room.size_at(run, 2))
        if room.must_stay_quantized(name, run, need, tokens):
            held = _held(name, run, policy, stays_quantized=True)
    model, found = _with_adapters(held) if run.lora.rank else _merged(name, held)
    need = room.size_of(found)
    wide = [key for key, w in found.items() if not (w.dtype == jnp.bfloat16 or is_frozen(w.like))]
    wide = [key for key in wide if not lora.is_adapter(key)]
    if may_round and wide and not room.fits(need, run, tokens):
        terminal.warn(
            f"{name} needs {terminal.size(need)} in float32, which is too much for the device, so "
            "its weights are rounded as by export --dtype=bfloat16"
        )
        found |= {key: narrowing.in_bfloat16(held, key, found[key]) for key in wide}
    return _filled(widening(policy), model, found, keeps_bfloat16=True)


def rounding_for(run: Run, serving: Any) -> served.Rounding | None:
    """How the model of `run` is rounded, if it is. `serving` is as for `from_pretrained`."""
    if not (serving or run.policy.serves):
        return None
    chosen = served.rounding(run, serving or None)
    return chosen if chosen.formats else None


def rounded_for_inference(
    run: Run, found: served.Served, policy: policies.Policy, may_round: bool, tokens: int = 0
) -> models.Model:
    """As `for_inference`, with the served weights of `run`. `policy` must not round them again."""
    values = found.values()
    need = room.size_of(values)
    if may_round and policy.param_dtype == "float32" and not room.fits(need, run, tokens):
        terminal.warn(
            f"the served weights need {terminal.size(need)} in float32, which is too much for the "
            "device, so they are held in bfloat16"
        )
        values |= {name: values[name].astype(jnp.bfloat16) for name in found.rounding.formats}
    return with_weights(policy, found.rounding.config, values)


def with_weights(
    policy: policies.Policy, config: models.ModelConfig, found: Mapping[str, Lazy]
) -> models.Model:
    """As `for_inference`, for a model without adapters that has these weights."""
    if policy.propagates or policy.param_dtype == policy.compute_dtype != "float32":
        return _filled(policy, weights.abstract(config), found)
    return _filled(widening(policy), weights.abstract(config), found, keeps_bfloat16=True)


def widening(policy: policies.Policy) -> policies.Policy:
    """`policy`, but it treats bfloat16 weights as frozen, and so widens them only when in use."""
    return policy.replace(frozen=policy.frozen or "bfloat16")


def _loaded(name: str, policy: policies.Policy, labels: Sequence[str], seed: int) -> models.Model:
    run = origins.read(name).run
    # Rounding a merged weight would undo a small fine-tune.
    rounds_adapters = run.lora.rank and policy != policies.get("fp32")
    is_same = tuple(labels) in ((), run.model.labels)
    if rounds_adapters and not is_same:
        raise UserError(
            f"a new head needs the adapters of {name} merged, which would round them away; "
            "load it under fp32, and give that model to policy.prepare"
        )
    stays_quantized = is_same and _asks_for_quantized(run, policy)
    if is_same and run.quantized and not stays_quantized:
        need = room.size_at(run, jnp.dtype(policy.param_dtype).itemsize)
        stays_quantized = room.must_stay_quantized(name, run, need)
    held = _held(name, run, policy, stays_quantized)
    if stays_quantized or rounds_adapters:
        return _filled(policy, *_with_adapters(held))
    return _filled(policy, *_merged(name, held, labels, seed))


def _held(name: str, run: Run, policy: policies.Policy, stays_quantized: bool) -> origins.Held:
    # `held_weights` resolves a policy for each of the run's own stacks, so no depth may cut one.
    depths = paths.depths_below("blocks", policy.patterns)
    rounding = policy if set(depths) <= set(run.model.depths) else None
    return origins.held_weights(name, None, rounding, origins.OWN if stays_quantized else None)


def _with_adapters(held: origins.Held) -> tuple[models.Model, dict[str, Lazy]]:
    """The abstract model that a run trained, and its weights as the run holds them."""
    return objects.model_and_optimizer(held.run)[0], dict(held.weights)


def _merged(
    name: str, held: origins.Held, labels: Sequence[str] = (), seed: int = 0
) -> tuple[models.Model, dict[str, Lazy]]:
    """The abstract model for `labels`, without adapters, and its weights."""
    source = held.run.model
    target = dataclasses.replace(source, labels=labels or source.labels)
    found, fresh = weights.transfer(held.merged(), source, target, seed)
    if fresh and not labels:
        raise UserError(
            f"{name} has no weights for its {' or '.join(fresh)}; train them with init_from, "
            "or give from_pretrained labels= for a new classifier"
        )
    return weights.abstract(target), found


def _filled(
    policy: policies.Policy, abstract: Any, found: Mapping[str, Lazy], keeps_bfloat16: bool = False
) -> models.Model:
    """What `policy.apply` gives for a model with these weights, without ever making that model."""
    if policy.propagates:  # Propagated scales can't pass through a quantized weight.
        found = {name: w.decoded() if is_frozen(w.like) else w for name, w in found.items()}
    likes = {name: weight.like for name, weight in found.items()}
    model = nnx.eval_shape(lambda likes: policy.apply(weights.filled(abstract, likes)), likes)
    found = weights.regrouped(found, model.config)
    shapes = paths.by_name(nnx.state(model, nnx.Param))
    for name, like in shapes.items():
        is_kept = keeps_bfloat16 and like.dtype == jnp.float32 and found[name].dtype == jnp.bfloat16
        shapes[name] = found[name].like if is_kept else like
    unplaced = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    taken = {name: found[name] for name in shapes}
    arrays = lazy.fill_all(unplaced, taken, lambda name: policy.at(name).cast)
    return weights.filled(model, weights.by_name(arrays))


def _asks_for_quantized(run: Run, policy: policies.Policy) -> bool:
    """Whether a run has quantized its frozen weights, and `policy` would do so too."""
    if not run.quantized:
        return False
    under_policy = dataclasses.replace(run, policy=policy, gradient_release=False, log_fp8=False)
    return bool(under_policy.quantized)


def tokenizer(name: str, instead: str = "") -> tokenizers.Tokenizer:
    """Loads the tokenizer of a trained model, and checks that its ids fit the model.

    Args:
      name: the model, named as for `from_pretrained`.
      instead: a tokenizer to use in place of the model's own: `bytes`, a `tokenizer.json`, a
        folder or a Hugging Face name.

    Returns:
      The tokenizer, which has `encode` and `decode`.

    Examples:
      >>> from zoo import pretrained
      >>> tokenizer = pretrained.tokenizer("openai-community/gpt2")  # doctest: +SKIP
      >>> tokenizer.encode("Hello world").tolist()  # doctest: +SKIP
      [15496, 995]
    """
    origin = origins.read(name)
    if not (instead or origin.tokenizer):
        raise UserError(f"{name} comes with no tokenizer; name one with --tokenizer")
    found = tokenizers.from_config(
        dataclasses.replace(origin.run.data, tokenizer=instead or origin.tokenizer)
    )
    if not found.fits(origin.run.model.vocabulary):
        raise UserError(
            f"the tokenizer {found.name} has {found.vocabulary} tokens and {name} only "
            f"{origin.run.model.vocabulary}; name the model's own with --tokenizer"
        )
    return found
