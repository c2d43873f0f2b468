"""Low-rank adapters (Hu et al., arXiv 2106.09685): the `lora.*` keys, adding them, merging them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import policies
from policies.extend import depths, paths, serving
from zoo import models
from zoo.models import layers, lazy
from zoo.models.family import Architecture, fused_parts, stored
from zoo.models.layers.common import Dense, Embed, axes
from zoo.models.lazy import Lazy
from zoo.runtime.settings import Section

# Heads that a trained model lacks, so they are trained whole.
NEW_HEADS = ("classifier/", "pooler/")
AUTO = "auto"  # As `lora.tokens`, it lets the run find the tokens. Until then there are none.
# The least peak rate of `Rows`, times the model's width. A step then moves a logit by a nat or two.
_ROW_RATE = 5.0


@dataclasses.dataclass(frozen=True)
class LoraConfig(Section):
    """The `lora.*` keys, which docs/lora.md describes."""

    prefix = "lora."

    rank: int = 0  # 0: no adapters
    alpha: float = 16.0
    targets: Any = ("blocks",)
    tokens: Any = AUTO  # or the ids whose rows are trained too

    def check(self) -> None:
        self.require_at_least(0, "rank")
        if self.alpha <= 0:
            raise self.error("alpha", "must be more than 0")
        self.read_list("targets")
        if not self.targets:
            raise self.error("targets", "must name a dense layer, such as query")
        if self.tokens != AUTO:
            listed = self.tokens if isinstance(self.tokens, list | tuple) else [self.tokens]
            ids = ",".join(map(str, listed)).replace(",", " ").split()
            if not all(map(str.isdecimal, ids)):
                raise self.error("tokens", f"must be {AUTO}, or a list of token ids")
            object.__setattr__(self, "tokens", tuple(sorted(set(map(int, ids)))))

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.tokens if self.rank and self.tokens != AUTO else ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Adapter(nnx.Module):
    """Adds `scale * a @ b` to a dense layer's kernel, without forming it."""

    def __init__(self, kernel: nnx.Param[Any], a: Any, b: Any, scale: float) -> None:
        *stack_axes, first, second = layers.axes_of(kernel)
        self.a = nnx.Param(a, **axes(*stack_axes, first, "rank"))
        self.b = nnx.Param(b, **axes(*stack_axes, "rank", second))
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.scale * (x @ self.a[...])) @ self.b[...]

    def adds_to(self) -> serving.Adapter:
        """Tells a policy with `serving` to round the kernel and this adapter as one."""
        return serving.Adapter("kernel", ("a", "b"), options=(("scale", self.scale),))


class GroupedAdapter(Adapter):
    """An adapter for each expert, whose `rows` are sorted as for `policies.grouped_matmul`."""

    def __call__(self, rows: jax.Array, sizes: jax.Array) -> jax.Array:  # type: ignore[override]
        narrow = policies.grouped_matmul(rows, self.a[...], sizes)
        return policies.grouped_matmul(self.scale * narrow, self.b[...], sizes)


class Rows(nnx.Module):
    """Adds to the rows of a few tokens, in the embedding or in the head."""

    def __init__(self, ids: tuple[int, ...], model: models.ModelConfig, table: str) -> None:
        """`table` is the name of the layer's own parameter."""
        self.rows = nnx.Param(jnp.zeros((len(ids), model.width)), **axes("rank", "embed"))
        self.ids, self.vocabulary, self.table = ids, model.vocabulary, table

    def __call__(self, x: jax.Array) -> jax.Array:
        """What the rows add to the logits."""
        return (x @ self.rows[...].T) @ jax.nn.one_hot(jnp.array(self.ids), self.vocabulary)

    def looked_up(self, tokens: jax.Array) -> jax.Array:
        """What the rows add to the embeddings of `tokens`."""
        return (tokens[..., None] == jnp.array(self.ids)).astype(jnp.float32) @ self.rows[...]

    def adds_to(self) -> serving.Adapter:
        """Tells a policy with `serving` to round the table and these rows as one."""
        options = ("ids", self.ids), ("axis", _token_axis(self.table))
        return serving.Adapter(self.table, ("rows",), serving.plus_rows, options)


def adapt(model: models.Model, config: LoraConfig, key: jax.Array) -> models.Model:
    """Gives each targeted layer of `model` an `Adapter`, and `lora.tokens` their `Rows`.

    It works in place, and changes no result.
    """
    targets, count = _targets(model, config) if config.rank else {}, model.config.layers
    kinds = sorted(set(map(depths.uncut, targets)))
    for name, layer in targets.items():
        # The values are drawn for all layers, so that they don't depend on how stacks are cut.
        own_key = jax.random.fold_in(key, kinds.index(depths.uncut(name)))
        stack, *inner, inputs, outputs = layer.kernel.shape
        shape, bound = (count, *inner, inputs, config.rank), inputs**-0.5
        drawn = jax.random.uniform(own_key, shape, minval=-bound, maxval=bound)
        a = drawn[jnp.array(depths.layers_in(name, count))]
        b = jnp.zeros((stack, *inner, config.rank, outputs))
        kind = Adapter if isinstance(layer, Dense) else GroupedAdapter
        layer.lora = nnx.data(kind(layer.kernel, a, b, config.scale))
    if not (ids := config.token_ids):
        return model
    if not isinstance(model, models.Decoder):
        raise config.error("tokens", "is for decoders; leave it out")
    if ids[-1] >= model.config.vocabulary:
        raise config.error("tokens", f"must be below the vocabulary, {model.config.vocabulary}")
    for table in (model.embed, model.head.dense):
        if isinstance(table, Embed | Dense):
            name = "embedding" if isinstance(table, Embed) else "kernel"
            table.lora = nnx.data(Rows(ids, model.config, name))
    return model


def with_faster_rows(
    tx: optax.GradientTransformation, peak_rate: float, width: int
) -> optax.GradientTransformation:
    """`tx`, with the updates of `Rows` made larger if its rate is too low for them.

    Pretraining has pushed an unused token's logit some 20 nats down. At the rate that suits the
    adapters, it would take a thousand steps to come back. `collage_adamw` rounds its own updates,
    so under it the rows keep the adapters' rate.
    """
    factor = max(_ROW_RATE / width / peak_rate, 1) if peak_rate else 1

    def scaled(name: str, update: jax.Array) -> jax.Array:
        return factor * update if name.endswith("/lora/rows") else update

    return optax.chain(tx, optax.stateless(lambda updates, _: paths.map_weights(scaled, updates)))


def token_tables(model: models.ModelConfig) -> list[str]:
    """The names of the weights that have a row for each token."""
    return ["embed/embedding"] if model.tied_head else ["embed/embedding", "head/dense/kernel"]


def by_token(name: str, table: Any) -> Any:
    """The embedding or the head's kernel, with the tokens along its first axis."""
    return table.T if _token_axis(name) else table


def _token_axis(name: str) -> int:
    return 1 if name.endswith("kernel") else 0


def carried(
    adapters: Mapping[str, Lazy], source: LoraConfig, target: LoraConfig
) -> dict[str, Lazy]:
    """Adapters that were trained under `source`, changed to add the same under `target`."""
    found, places = dict(adapters), [target.token_ids.index(token) for token in source.token_ids]
    for name, weight in adapters.items():
        if name.endswith("/b"):
            wide = weight.astype(jnp.float32)
            found[name] = wide.map(lambda part, _: part * (source.scale / target.scale))
        elif name.endswith("/rows"):
            rows = np.zeros((len(target.token_ids), weight.shape[1]), np.float32)
            rows[places] = weight.whole()
            found[name] = lazy.as_lazy(rows)
    return found


def is_adapter(name: str) -> bool:
    return name.endswith(("/lora/a", "/lora/b", "/lora/rows"))


def factors(weights: Mapping[str, Any], kernel: str) -> tuple[Any, Any] | None:
    """The `(a, b)` that adapt the parameter named `kernel`, if any do."""
    adapter = kernel.removesuffix("kernel") + "lora/"
    return (weights[adapter + "a"], weights[adapter + "b"]) if adapter + "a" in weights else None


def merged(weights: Mapping[str, Lazy], config: LoraConfig) -> dict[str, Lazy]:
    """Each weight but the adapters, with its adapter added."""
    own = (name for name in weights if not is_adapter(name))
    return {name: added_to(name, weights[name], weights, config) for name in own}


def added_to(name: str, weight: Lazy, adapters: Mapping[str, Lazy], config: LoraConfig) -> Lazy:
    """The weight `name` with what `adapters` add to it, in float32; or as it is, if none does."""
    if pair := factors(adapters, name):
        a, b = pair
        return weight.map(lambda part, at: _merge(part, a.read(at), b.read(at), config.scale))
    if (rows := adapters.get(rows_name(name))) is None:
        return weight
    return weight.map(lambda part, at: _with_rows(name, config.token_ids, part, rows.read(at)))


def is_adapted(name: str, adapters: Mapping[str, Any]) -> bool:
    """Whether any of `adapters` adds to the weight `name`."""
    return factors(adapters, name) is not None or rows_name(name) in adapters


@jax.jit
def _merge(kernel: Any, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return serving.plus_low_rank(kernel, a, b, scale=scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_rows(name: str, ids: tuple[int, ...], table: Any, rows: jax.Array) -> jax.Array:
    return serving.plus_rows(table, rows, ids=ids, axis=_token_axis(name))


def rows_name(table: str) -> str:
    """The name of the `Rows` that add to the weight `table`."""
    return f"{table.rpartition('/')[0]}/lora/rows"


def _adaptable(model: models.Model) -> dict[str, Dense | layers.GroupedDense]:
    """The blocks' dense layers and experts, but no router, and no gate that acts as one."""
    nodes = {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model)}
    # Not heads: `transformers` renames them as it loads, and PEFT then passes over their adapters.
    return {
        name: node
        for name, node in nodes.items()
        if isinstance(node, Dense | layers.GroupedDense)
        and name.startswith("blocks/")
        and layers.axes_of(node.kernel)[-1] != "choices"
    }


def _targets(model: models.Model, config: LoraConfig) -> dict[str, Dense | layers.GroupedDense]:
    adaptable, chosen = _adaptable(model), set()
    for pattern in config.targets:
        found = [name for name in adaptable if _matches(pattern, name, model.config)]
        if not found:
            listed = ", ".join(dict.fromkeys(map(depths.uncut, adaptable)))
            problem = f"has {pattern!r}, which is none of these layers: {listed}"
            raise config.error("targets", problem)
        # The experts' adapters are many times as large as the rest, so they must be asked for.
        taken = {n for n in found if "experts" in pattern or isinstance(adaptable[n], Dense)}
        if not taken:
            raise config.error(
                "targets",
                f"has {pattern!r}, which matches only experts; name them, as in experts or "
                "experts/down, or leave it out",
            )
        chosen |= taken
    return {name: adaptable[name] for name in sorted(chosen)}


def _matches(pattern: str, name: str, model: models.ModelConfig) -> bool:
    """Whether `pattern` matches a layer's path, or its last name in `transformers`."""
    theirs = [_their_name(kind, model, name) for kind in model.traits.architectures]
    return any(paths.matches(pattern, each) for each in (name, *theirs))


def _their_name(kind: Architecture, model: models.ModelConfig, name: str) -> str:
    """A name such as `q_proj`; empty if the layer has none."""
    module, layer = depths.uncut(name), depths.layers_in(name, model.layers)[0]
    for names in (kind.in_layer(model, layer), *kind.forms, kind.modules):
        for ours, theirs in names.items():
            if {module, f"{module}/kernel"} & set(fused_parts(ours)):
                return stored(theirs).name.removesuffix(".weight").rpartition(".")[2]
    return ""
