"""A run's frozen weights: how they are loaded, and whether their source is still the same."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from policies.tracing import stacks
from zoo.checkpoints.state import StateSpec
from zoo.checkpoints.store import Manifest
from zoo.config import Run
from zoo.errors import UserError
from zoo.pretrained import origins
from zoo.runtime import hosts


def loaded(spec: StateSpec, name: str, weight: Any) -> Any:
    """A float32 weight in its frozen format, on the mesh. A stack is read a layer at a time."""
    like, sharding = spec.frozen[name], spec.weight_shardings[name]
    placed = jax.tree.map(lambda array: array.sharding, like)

    def held(shape: tuple[int, ...], read: Callable[[Any], Any]) -> Any:
        wide = jax.make_array_from_callback(shape, sharding, read)
        return spec.run.policy.freeze({name: wide})[name]

    def layer_of(layer: int, index: Any) -> Any:
        return weight[(slice(layer, layer + 1), *index[1:])]

    if isinstance(weight, jax.Array):
        return jax.device_put(spec.run.policy.freeze({name: weight})[name], placed)
    if like.ndim < 3:
        return jax.block_until_ready(jax.device_put(held(like.shape, weight.__getitem__), placed))
    stack = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), like)
    for layer in range(like.shape[0]):
        part = held((1, *like.shape[1:]), functools.partial(layer_of, layer))
        # Without the wait, the host could read every layer before the device has taken one.
        stack = jax.block_until_ready(_with_layer(stack, layer, part))
    return jax.device_put(stack, placed)


def base_of(run: Run) -> str:
    """The fingerprint of the model that `run` takes frozen weights from, or "". All hosts call."""
    with hosts.together():
        is_needed = run.init_from and run.freezes and hosts.is_first()
        found = origins.fingerprint(run.init_from) if is_needed else ""
    return str(hosts.gather(found)[0])


def check_base(run: Run, manifest: Manifest, folder: str) -> None:
    """Refuses to resume if `init_from` is still there, and has other weights. All hosts call it."""
    now = then = manifest.data.get("base")
    if then and run.init_from == manifest.config["init_from"]:
        with contextlib.suppress(UserError):  # it is gone, and the run has its own copy
            now = base_of(run)
    if now != then:
        raise UserError(
            f"the base model {run.init_from} has changed since {folder} froze its weights; put it "
            f"back, or go on with the run's own copy of them: --config.init_from={folder}"
        )


def warnings(run: Run) -> list[str]:
    if run.freezes and not run.init_from:
        return ["warning: without init_from, the frozen weights stay random"]
    if run.policy.frozen and not run.freezes:
        return [f"warning: no weight is held in {run.policy.frozen}; set lora.rank or freeze"]
    return []


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: Any, layer: jax.Array, part: Any) -> Any:
    return jax.tree.map(lambda whole, new: stacks.with_layer(whole, layer, new), stack, part)
