"""A model's weights as a served file holds them. Writers only pack these, and never round again."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import policies
from policies.extend import is_published, serving, stacks, unknown
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import ModelConfig, lazy, weights
from zoo.models.family import Names
from zoo.models.lazy import Lazy
from zoo.models.rounding import NONE, served_like
from zoo.pretrained import narrowing, origins
from zoo.pretrained.huggingface import names, writing
from zoo.pretrained.huggingface.writing import Unread
from zoo.state import as_policy

_LLAMA_CPP_TYPE = re.compile(r"i?q\d_", re.IGNORECASE)  # as Q4_K_M and IQ3_XS


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Which of a model's weights are rounded. It is known without reading any.

    Attributes:
      config: the model, with its stacks cut so that each has one format.
      formats: the format of each rounded weight, by our names.
      main: the format that stands for them all; empty if nothing is rounded.
      is_trained_for: whether the model has trained through just this rounding.
      policy: one that rounds another model alike.
    """

    config: ModelConfig
    formats: Mapping[str, str]
    main: str
    is_trained_for: bool
    policy: policies.Policy

    @property
    def used(self) -> list[str]:
        """Each format that is used, with the main one first."""
        return sorted(set(self.formats.values()), key=lambda name: (name != self.main, name))

    def format_of(self, tensor: names.Tensor) -> str | None:
        """The format of a tensor of `transformers`. Refuses one whose parts have several."""
        found = {self.formats.get(part.name): part.name for part in tensor.parts}
        if len(found) > 1:
            each = " and ".join(f"{name} in {x or 'no format'}" for x, name in found.items())
            raise UserError(f"{tensor.name} is one tensor, and has {each}; give them one format")
        return next(iter(found))


def rounding(run: Run, quantize: Any = None) -> Rounding:
    """How the model of `run` is rounded. Refuses a shape that a format can't hold.

    `quantize` is a format, `NONE`, or a policy whose `serving` and overrides count. Without it, or
    if it is the run's own format, the run's policy counts.
    """
    policy = _policy(run.policy, quantize)
    model = nnx.eval_shape(lambda x: stacks.cut(x, policy.patterns), weights.abstract(run.model))
    params = {"/".join(map(str, at)): x for at, x in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    if policy is not run.policy:
        policy.check_patterns(["head", *params])
    formats = serving.formats(policy, params)
    for name, format in formats.items():
        serving.FORMATS[format].block_for(params[name].shape[-2 if _is_kernel(name) else -1], name)
    used = sorted(set(formats.values()))
    main = policy.serving if policy.serving in used else next(iter(used), "")
    is_trained_for = bool(formats) and formats == serving.formats(run.policy, params)
    alike = served_like(policies.Policy(), policy)
    return Rounding(model.config, formats, main, is_trained_for, alike)


def _policy(own: policies.Policy, quantize: Any) -> policies.Policy:
    if quantize is None or quantize == own.serving:
        return own
    if not isinstance(quantize, str) or quantize.lstrip().startswith("{"):
        return as_policy(quantize)
    if _LLAMA_CPP_TYPE.match(quantize) and quantize.lower() not in serving.FORMATS:
        raise UserError(
            f"only llama.cpp makes {quantize}; export a GGUF file with --quantize={NONE} and give "
            "it to llama-quantize, or use q4_0 or q8_0"
        )
    if quantize not in (*serving.FORMATS, NONE):
        raise UserError(unknown("format", quantize, [*serving.FORMATS, NONE]))
    return policies.Policy(serving=None if quantize == NONE else quantize)


@dataclasses.dataclass(frozen=True)
class Served:
    """A model's served weights, unread.

    Attributes:
      weights: by our names, what each rounded weight is rounded from, and any other as it is held.
        One that was published in its format stays so, and keeps its own codes.
    """

    rounding: Rounding
    weights: Mapping[str, Lazy]
    _peaks: dict[Any, jax.Array] = dataclasses.field(default_factory=dict, init=False)

    def values(self) -> dict[str, Lazy]:
        """The value of each weight, in our layout. A rounded one is float32."""

        def rounded(name: str) -> Lazy:
            like = jax.ShapeDtypeStruct(self.weights[name].shape, jnp.float32)
            return Lazy(like, lambda at: _value(self._quantized(name, at), _is_kernel(name)))

        return {**self.weights, **{name: rounded(name) for name in self.rounding.formats}}

    def tensors(self, form: Names | None = None) -> dict[str, Unread]:
        """The tensors of `transformers`, by name. `form` is as for `names.tensors`.

        A rounded one is `[..., out, in]`, even where `transformers` has those axes swapped.
        """
        config, pieces = self.rounding.config, writing.Pieces()
        found = writing.unread(config, self.weights, form)
        for tensor in writing.exported(config, form):
            if not (format := self.rounding.format_of(tensor)):
                continue
            shape = tensor._replace(transposed=_is_kernel(tensor.parts[0].name)).shape
            for name in tensor.pieces:
                read = functools.partial(pieces.take, name, functools.partial(self._joined, tensor))
                found[name] = Unread(shape, np.dtype(np.float32), read, format)
        return found

    def _quantized(self, name: str, layer: lazy.Layer) -> serving.Quantized:
        """A part of a rounded weight, as `[..., out, in]`."""
        format, peak = self.rounding.formats[name], None
        if is_published(self.weights[name].like):
            return serving.codes_of(self.weights[name].read(layer))
        if serving.FORMATS[format].has_tensor_scale:
            peaks = [self._peak(each, layer) for each in self._sharing[name]]
            peak = functools.reduce(jnp.maximum, peaks)
        return _quantize(self.weights[name].read(layer), peak, format, _is_kernel(name))

    def _peak(self, name: str, layer: lazy.Layer) -> jax.Array:
        if (name, layer) not in self._peaks:
            self._peaks[name, layer] = _largest(self.weights[name].read(layer))
        return self._peaks[name, layer]

    @functools.cached_property
    def _sharing(self) -> dict[str, list[str]]:
        """For each weight whose format has a scale for the tensor, all that share this scale."""
        formats = self.rounding.formats
        scaled = [name for name in formats if serving.FORMATS[formats[name]].has_tensor_scale]
        return {name: group for group in serving.fused(scaled) for name in group}

    def _joined(self, tensor: names.Tensor) -> dict[str, serving.Quantized]:
        """The pieces of a rounded tensor, on the host. Joining moves whole blocks."""
        parts = [self._on_host(part) for part in tensor.parts]
        is_kernel = _is_kernel(tensor.parts[0].name)

        def fused(*arrays: Any) -> Any:
            if not is_kernel:
                return tensor.fuse(arrays)
            return tensor.fuse([each.swapaxes(-1, -2) for each in arrays]).swapaxes(-1, -2)

        whole = _combined(fused, parts)
        if "*" not in tensor.name:
            return {tensor.name: whole}
        return {name: _at(whole, expert) for expert, name in enumerate(tensor.pieces)}

    def _on_host(self, part: names.Part) -> serving.Quantized:
        found = jax.tree.map(lazy.as_numpy, self._quantized(part.name, part.slot))
        scales = found.scale.data if isinstance(found.scale, serving.Quantized) else found.scale
        if np.isnan(scales).any():
            raise UserError(
                f"{self.rounding.formats[part.name]} can't hold {part.name}, since some of its "
                "values aren't finite or are too large; export an earlier checkpoint"
            )
        return found if part.slot is None else _at(found, 0)


def read(name: str, chosen: Rounding, dtype: str | None = None, base: str | None = None) -> Served:
    """The served weights of the model called `name`. `base` is as for `origins.held_weights`."""
    if not chosen.is_trained_for:
        return from_held(origins.held_weights(name, base=base), chosen, dtype)
    held = origins.held_weights(name, policy=origins.read(name).run.policy, base=origins.OWN)
    return from_held(held, chosen, dtype)


def from_held(held: origins.Held, chosen: Rounding, dtype: str | None = None) -> Served:
    """The served weights of `held`. Those that aren't rounded are in `dtype`.

    For a model that has trained through the rounding, `held` must be as its forward pass read it,
    and by default the unrounded weights stay just so. Any other model's are in bfloat16.
    """
    if chosen.config != held.run.model:
        cut = (weights.regrouped(x, chosen.config) for x in (held.weights, held.high_words))
        held = held._replace(weights=next(cut), high_words=next(cut))
    found = held.merged()
    if missing := sorted(set(weights.shapes(chosen.config)) - set(found)):
        raise UserError(f"the model has no weights for {missing[0]}; train them with init_from")

    published = {name: weight.like for name, weight in found.items() if is_published(weight.like)}
    kept = serving.kept(chosen.formats, published)

    def stored(name: str, weight: Lazy) -> Lazy:
        if name in chosen.formats:
            return weight if name in kept else weight.decoded()
        if dtype == "bfloat16" or not (dtype or chosen.is_trained_for):
            return narrowing.in_bfloat16(held, name, weight)
        weight = weight.decoded()
        is_kept = weight.dtype == jnp.float32 or (weight.dtype == jnp.bfloat16 and not dtype)
        return weight if is_kept else weight.map(lambda part, _: part.astype(jnp.float32))

    return Served(chosen, {name: stored(name, weight) for name, weight in found.items()})


def _is_kernel(name: str) -> bool:
    """Whether we hold a matrix as `[in, out]`. An embedding is `[out, in]`."""
    return name.endswith("/kernel")


@functools.partial(jax.jit, static_argnums=(2, 3))
def _quantize(part: Any, peak: Any, format: str, is_kernel: bool) -> serving.Quantized:
    return serving.quantize(part.swapaxes(-1, -2) if is_kernel else part, format, peak)


@functools.partial(jax.jit, static_argnums=1)
def _value(matrix: serving.Quantized, is_kernel: bool) -> jax.Array:
    return matrix.dequantize().swapaxes(-1, -2) if is_kernel else matrix.dequantize()


@jax.jit
def _largest(part: Any) -> jax.Array:
    return jnp.abs(part.astype(jnp.float32)).max((-2, -1))


def _at(stack: serving.Quantized, index: int) -> serving.Quantized:
    return jax.tree.map(lambda array: array[index], stack)


def _combined(join: Callable[..., Any], parts: list[serving.Quantized]) -> serving.Quantized:
    """Joins the parts' codes, and their blocks' scales. They share any scale for the tensor."""
    first, data = parts[0], join(*(part.data for part in parts))
    if isinstance(first.scale, serving.Quantized):
        if any((part.scale.scale != first.scale.scale).any() for part in parts):
            raise UserError(
                "this model was published with different NVFP4 scales for matrices that the file "
                "holds as one; choose another format"
            )
        scale = first.scale.replace(data=join(*(part.scale.data for part in parts)))
    else:
        scale = join(*(part.scale for part in parts))
    return first.replace(data=data, scale=scale, length=data.shape[-1])
