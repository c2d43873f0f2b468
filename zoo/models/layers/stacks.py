"""A model's blocks, as stacks of like layers that are run by scans.

Most models are one stack, the module `blocks`. A model has several if its layers differ in kind, or
if a pattern names a depth. Then `blocks` is a dict, whose keys say which layers each stack holds:
`0:1_of_12` and `1:12_of_12`. A repeating pattern of layers, such as `0:12:2_of_12` and
`1:12:2_of_12`, is a stack for each place in the pattern, and one scan runs them in turn.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from policies import scaling
from policies.extend import binding_of, depths, paths, to_compute_dtype
from zoo.models import formats
from zoo.models.config import ModelConfig
from zoo.models.layers.caches import layer_of, with_layer
from zoo.models.layers.common import axes_of, compute_dtype, stream
from zoo.models.layers.experts import PRODUCT
from zoo.models.layers.routing import CHOSEN, Load

# The `jax.checkpoint` policy for each `model.remat`: what a layer saves beside its input.
_KEPT = {
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(CHOSEN, PRODUCT),
    ),
    "full": jax.checkpoint_policies.save_only_these_names(CHOSEN),
}


class Stacked(nnx.Module):
    """The base of a model whose `blocks` are scanned.

    A block is called as `x, cache, load = block(x, key, context, cache)`. `load` is its router's
    `Load`, or None if it has no router.
    """

    config: ModelConfig

    def build_blocks(self, make: Callable[..., Any], kinds: Sequence[Any], rngs: nnx.Rngs) -> None:
        """Sets `blocks`. `kinds` has a value for each layer, and `make(kind, rngs)` builds one."""
        # Each layer's kind is kept as the number of the first layer that has it. If all layers are
        # alike, one number stands for them, so that a model which is far too deep is refused soon.
        marks = kinds
        if published := self.config.published_formats:  # A stack holds a weight in one format.
            marks = [(kind, formats.in_layer(published, n)) for n, kind in enumerate(kinds)]
        are_alike = marks.count(marks[0]) == len(marks)
        self.kinds = (0,) if are_alike else tuple(map(marks.index, marks))
        keys = jax.random.split(rngs.params(), self.config.layers)

        def stack(layers: range) -> nnx.Module:
            kind = kinds[layers.start]
            blocks = nnx.vmap(lambda key: make(kind, nnx.Rngs(key)))(keys[_slice(layers)])
            for _, param in nnx.iter_graph(blocks):
                if isinstance(param, nnx.Param):
                    param.set_metadata(out_sharding=("layers", *axes_of(param)))
            return blocks

        self._set_blocks(stack)

    def stacks(self) -> dict[range, Any]:
        """Each stack by the layers that it holds, in the order of their first layers."""
        if not isinstance(self.blocks, nnx.Dict):
            return {range(self.config.layers): self.blocks}
        names = {layers: depths.stack_name(layers, self.config.layers) for layers in self._plan()}
        return {layers: self.blocks[name] for layers, name in names.items()}

    def cut_stacks(self, patterns: Sequence[str], path: str) -> None:
        """Cuts the stacks in place, so that each depth in `patterns` selects whole ones.

        `policy.prepare` and `policy.apply` call this on their copy. `path` is this module's own.
        """
        asked = {*self.config.depths, *paths.depths_below(f"{path}/blocks", patterns)}
        if asked == set(self.config.depths):
            return
        old = self.stacks()
        self.config = dataclasses.replace(self.config, depths=tuple(sorted(asked)))
        states = {layers: scaling.unscale(nnx.state(stack)) for layers, stack in old.items()}

        def stack(layers: range) -> nnx.Module:
            like = next(old[held] for held in old if layers.start in held)
            return nnx.merge(nnx.graphdef(like), restacked(sources_of(layers, states)))

        self._set_blocks(stack)

    def source_of(self, layer: int) -> int | None:
        """The layer whose returned cache `layer` gets as `context.shared`, if there is one.

        All the layers of a stack must have the same source, which an earlier scan must run.
        """
        return None

    def run_blocks(
        self, x: jax.Array, key: jax.Array | None, context: Any, caches: Any = None
    ) -> tuple[jax.Array, dict[int, Any], Load | None]:
        """Runs every layer. What a block writes to its variables is kept in its stack.

        Caches go in and come out by each stack's first layer. The load has a row for each router.
        """
        keys = None if key is None else jax.random.split(key, self.config.layers)
        new_caches: dict[int, Any] = {}
        loads = []
        previous = self
        # The stacks of a repeating pattern have the same end.
        for _, group in itertools.groupby(self.stacks().items(), lambda item: item[0].stop):
            stacks = dict(group)
            first = next(iter(stacks.values()))
            # A scan keeps the residual stream in the dtype that it enters with.
            if self.config.depths and compute_dtype(first) != compute_dtype(previous):
                x, previous = to_compute_dtype(x, binding_of(first).path), first
            contexts = {
                its: context._replace(shared=self._shared(its, new_caches)) for its in stacks
            }
            x, results = _scan(stacks, self.config, x, keys, contexts, caches or {})
            for layers, (cache, load, written) in zip(stacks, results, strict=True):
                nnx.update(stacks[layers], written)
                new_caches[layers.start] = cache
                if load is not None:
                    loads.append(load)
        joined = Load(*map(jnp.concatenate, zip(*loads, strict=True))) if loads else None
        return x, new_caches, joined

    def _shared(self, layers: range, caches: dict[int, Any]) -> Any:
        """The part of `caches` that the source of `layers` returned."""
        if (source := self.source_of(layers.start)) is None:
            return None
        held = next(each for each in self.stacks() if source in each)
        # A policy widens what a loop only reads, so the loop gets one layer and not the stack.
        return jax.tree.map(operator.itemgetter(held.index(source)), caches[held.start])

    def _set_blocks(self, stack: Callable[[range], nnx.Module]) -> None:
        plan, total = self._plan(), self.config.layers
        if len(plan) == 1 and not self.config.depths:
            self.blocks: Any = stack(plan[0])
        else:
            self.blocks = nnx.Dict({depths.stack_name(each, total): stack(each) for each in plan})

    def _plan(self) -> list[range]:
        """The layers of each stack. They are of one kind, and the same depths select them."""
        if len(self.kinds) == 1 and not self.config.depths:
            return [range(self.config.layers)]
        kinds = itertools.islice(itertools.cycle(self.kinds), self.config.layers)
        named = [depths.layers_at(depth, self.config.layers) for depth in self.config.depths]
        marks = [(kind, [n in each for each in named]) for n, kind in enumerate(kinds)]
        plan, start = [], 0
        while start < len(marks):
            period, length = _repeating_start(marks[start:])
            plan += [range(start + place, start + length, period) for place in range(period)]
            start += length
        return plan


def sources_of(layers: range, stacks: dict[range, Any]) -> list[Any]:
    """For each of `layers`: the stack that holds it and its index there, or None if none does."""
    places = {n: (stack, index) for held, stack in stacks.items() for index, n in enumerate(held)}
    return [places.get(n) for n in layers]


def restacked(sources: list[tuple[Any, int]]) -> Any:
    """A new stack of the layers that `sources_of` found. The stacks may be pytrees."""
    stacks, indices = zip(*sources, strict=True)
    return jax.tree.map(
        lambda *xs: jnp.stack([x[i] for x, i in zip(xs, indices, strict=True)]), *stacks
    )


def _repeating_start(marks: list[Any]) -> tuple[int, int]:
    """The period and the length of the longest start of `marks` that is a pattern repeated."""
    best = 1, 1
    for period in range(1, len(marks) // 2 + 1):
        length = period
        while marks[length : length + period] == marks[:period]:
            length += period
        if length > max(period, best[1]):
            best = period, length
        if length == len(marks):  # Nothing can be longer, and trying every period takes long.
            break
    return best


def _scan(
    stacks: dict[range, Any], config: ModelConfig, x: Any, keys: Any, contexts: Any, caches: Any
) -> tuple[jax.Array, list[Any]]:
    """One scan, whose every step runs a layer of each of `stacks`."""

    def run_layer(graphdef: Any, context: Any, x: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        state, key, cache, index, layer_input = inputs
        context = context._replace(layer=index, layer_input=layer_input)
        before = {path: variable.get_raw_value() for path, variable in nnx.to_flat_state(state)}
        block = nnx.merge(graphdef, state)
        y, cache, load = block(stream(x), key, context, cache)
        written = nnx.state(block, lambda path, now: now.get_raw_value() is not before.get(path))
        # A direct call of `features` applies the policy to each block alone, and a block's result
        # may then have another dtype than the scan carries.
        return stream(y).astype(x.dtype), (cache, load, written)

    # The scan carries the caches, since it would copy them if they went in and out by slices.
    # Scale propagation is the exception: any write rescales a whole array, so it gets the slices.
    own = {layers.start: caches[layers.start] for layers in stacks if layers.start in caches}
    policy = binding_of(next(iter(stacks.values()))).policy
    carried, sliced = ({}, own) if policy and policy.propagates else (own, {})

    runs, inputs = [], []
    for layers, stack in stacks.items():
        graphdef, state = nnx.split(stack)
        run: Any = functools.partial(run_layer, graphdef, contexts[layers])
        if config.remat != "none":
            # A loop already keeps the compiler from sharing the recomputed work. The compiler
            # removes a loop of one step, so a layer that was cut off alone needs the barrier.
            is_alone = len(layers) == 1 < config.layers
            run = jax.checkpoint(run, prevent_cse=is_alone, policy=_KEPT[config.remat])
        runs.append(run)
        own_keys = None if keys is None else keys[_slice(layers)]
        indices = jnp.arange(config.layers)[_slice(layers)]
        given = jax.tree.map(operator.itemgetter(_slice(layers)), contexts[layers].layer_input)
        inputs.append((state, own_keys, sliced.get(layers.start), indices, given))

    def step(carry: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
        x, held, results = carry[0], dict(carry[1]), []
        for layers, run, (state, key, cache, index, given) in zip(
            stacks, runs, inputs, strict=True
        ):
            if (start := layers.start) in held:
                place = (index - start) // layers.step
                x, (cache, *rest) = run(x, (state, key, layer_of(held[start], place), index, given))
                held[start], cache = with_layer(held[start], place, cache), None
            else:
                x, (cache, *rest) = run(x, (state, key, cache, index, given))
            results.append((cache, *rest))
        return (x, held), results

    # A loop of a few layers saves little compile time, and costs a CPU much in stacking values.
    unroll = config.layers <= 4 and config.remat == "none"
    (x, carried), results = jax.lax.scan(step, (stream(x), carried), inputs, unroll=unroll)
    pairs = zip(stacks, results, strict=True)
    return x, [(carried.get(layers.start, cache), *rest) for layers, (cache, *rest) in pairs]


def _slice(layers: range) -> slice:
    return slice(layers.start, layers.stop, layers.step)
