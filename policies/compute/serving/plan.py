"""Decides, for one traced call, which of its weights are rounded, and how."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from policies.compute import modules, scopes
from policies.compute.serving import adapters, frozen, layouts
from policies.compute.serving.layouts import Axis, Layout
from policies.compute.serving.primitive import Rounding, Unrounded
from policies.errors import PolicyError
from policies.numerics import is_frozen
from policies.numerics.served import FORMATS
from policies.spec import Spec, served
from policies.tracing import Equation, Function, calls, dataflow, paths, primitives


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `serving` does in one call.

    Attributes:
      weights: those to round, by their places among the jaxpr's inputs.
      in_float32: the places of the inputs that a float32 expression reads.
      multiplied: the names of the weights that reach a matmul.
    """

    weights: Mapping[int, Unrounded] = dataclasses.field(default_factory=dict)
    in_float32: Collection[int] = ()
    multiplied: Collection[str | None] = ()

    @property
    def adapters(self) -> list[adapters.Adapter]:
        return [each.rounding.adapter for each in self.weights.values() if each.rounding.adapter]


def plan(
    policy: Spec,
    fn: Function,
    args: Sequence[Any],
    traced: calls.Traced,
    inputs: Sequence[tuple[Any, str | None]],
) -> Plan:
    """Plans the call `fn(*args)`. `inputs` has each array of its jaxpr, with a weight's name."""
    call, found = traced.call, {}
    leaves, names = [leaf for leaf, _ in inputs], [name for _, name in inputs]
    uses = layouts.of_inputs(traced.jaxpr)
    assigned = {i for edit, _ in traced.edits if edit.is_param for i in traced.inputs_of(edit)}
    for places, boxes, adapted in _models(policy, call, call.object_names(fn), args, names):
        weights = {name: boxes.get(name, leaves[place]) for name, place in places.items()}
        own = {}
        for name, format in served.formats(policy, weights).items():
            held, adapter = leaves[places[name]], adapted.get(name)
            layout = _layout(name, held, uses[places[name]])
            if layout is None:
                continue
            if places[name] in assigned:
                raise PolicyError(
                    f"this call assigns {name}, which serving rounds; give it an override with "
                    "serving=None"
                )
            factors = tuple(leaves[places[each]] for each in (adapter.factors if adapter else ()))
            own[name] = Unrounded(Rounding(name, FORMATS[format], layout, adapter), held, factors)
            length = math.prod(held.shape[axis] for axis in own[name].axes(Axis.INPUT))
            FORMATS[format].block_for(length, name)
        found.update({places[name]: each for name, each in _with_exponents(_not_kept(own)).items()})
    in_float32 = dataflow.read_by(traced.jaxpr, _is_in_float32, primitives.COPIES)
    return Plan(found, in_float32, [name for name, use in zip(names, uses, strict=True) if use])


def _is_in_float32(eqn: Equation) -> bool:
    return scopes.has(eqn.source_info.name_stack, scopes.FLOAT32)


def _models(
    policy: Spec,
    call: calls.Call,
    models: Sequence[str],
    args: Sequence[Any],
    names: Sequence[str | None],
) -> list[tuple[dict[str, int], dict[str, Any], dict[str, adapters.Adapter]]]:
    """For each model of a call: its weights' places, their `nnx.Param`s, and their adapters.

    Two models may use the same names. One that keeps another policy is left to that policy.
    """
    found: list[Any] = [({}, {}, adapters.find(model)) for model in call.objects]
    spared = []
    for index, (model, name) in enumerate(zip(call.objects, models, strict=True)):
        own = [policy, None if name else modules.binding_of(model).policy]
        roots = modules.under_other_policies(model, own)
        spared += ["".join(f"{key}/" for key in (index, *root)) for root in roots]
    params, boxes = paths.by_name(call.params), paths.variables(call.params)
    for place, path in enumerate(params):
        if (weight := names[place]) is not None and not f"{path}/".startswith(tuple(spared)):
            places, boxed, _ = found[int(path.partition("/")[0])]
            places[weight] = place
            if path in boxes:
                boxed[weight] = boxes[path]
    plain = {name: i for i, name in enumerate(names) if i >= len(params) and name is not None}
    # A `FrozenArray` outside the first argument has this name, and no override could reach it.
    plain.pop("frozen", None)
    return [*found, (plain, paths.variables(args[0]) if plain else {}, {})]


def _layout(name: str, held: Any, used: Layout | None) -> Layout | None:
    """A weight's layout, or None if the call doesn't use it as a matrix."""
    leaf = name.rpartition("/")[2]
    if used is None:  # A kernel may reach its matmul in a way that can't be followed, as if masked.
        return (Axis.INPUT, Axis.OUTPUT) if leaf == "kernel" and len(held.shape) == 2 else None
    if Axis.INPUT not in used or Axis.OUTPUT not in used:
        return None
    if leaf == "embedding":  # A lookup that is written with one-hot ids sums over the other axis.
        return (*used[:-2], Axis.OUTPUT, Axis.INPUT)
    return used


def _not_kept(weights: Mapping[str, Unrounded]) -> dict[str, Unrounded]:
    """Leaves out the frozen weights that are in their served format already."""
    formats = {name: each.rounding.format.name for name, each in weights.items()}
    candidates = {
        name: each.held
        for name, each in weights.items()
        if is_frozen(each.held)
        and not each.factors
        and each.axes(Axis.INPUT) == (each.held.axis % each.held.ndim,)
    }
    kept = frozen.kept(formats, candidates)
    return {name: each for name, each in weights.items() if name not in kept}


def _with_exponents(weights: Mapping[str, Unrounded]) -> dict[str, Unrounded]:
    """Gives each weight its scale for the tensor, if its format has one."""
    found = dict(weights)
    scaled = [name for name, each in weights.items() if each.rounding.format.has_tensor_scale]
    for group in served.fused(scaled):
        own = {name: weights[name].own_exponent() for name in group}
        for name in group:
            alike = [each for each in own.values() if each.shape == own[name].shape]
            found[name] = weights[name].replace(exponent=functools.reduce(jnp.maximum, alike))
    return found
