"""The mapping between our parameters and the tensors of `transformers`."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from policies.extend import depths
from zoo.errors import UserError
from zoo.models import ModelConfig, weights
from zoo.models.family import Architecture, Names, Stored, fused_parts, stored
from zoo.pretrained.huggingface.configs import architecture_of

_LEAVES = {"embedding": "weight", "kernel": "weight", "scale": "weight", "bias": "bias"}
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
# Constants that older releases saved beside the weights.
_BUFFERS = re.compile(r"\.((attn|attention)\.(masked_)?bias|position_ids|token_type_ids|inv_freq)$")


class Part(NamedTuple):
    """One layer of one of our parameters, or all of one that lies outside the blocks."""

    name: str
    slot: int | None  # the layer's index in its stack
    shape: tuple[int, ...]


class Tensor(NamedTuple):
    """A tensor in `transformers`, which is one of our parts, or several fused along the outputs.

    If its name has a `*`, files hold it in pieces, one for each expert.
    """

    name: str
    parts: tuple[Part, ...]
    transposed: bool
    runs: int  # A fused tensor has its parts side by side this many times.
    unit_axis: int | None

    @property
    def pieces(self) -> Iterator[str]:
        """Its names in a file."""
        count = self.parts[0].shape[0] if "*" in self.name else 1
        return (self.name.replace("*", str(expert)) for expert in range(count))

    @property
    def spans_layers(self) -> bool:
        """Whether its parts are the layers of one parameter."""
        return len(self.parts) > 1 and len({depths.uncut(part.name) for part in self.parts}) == 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each piece."""
        shape = list(self.parts[0].shape)
        if len(self.parts) > 1:
            shape[-1] = sum(part.shape[-1] for part in self.parts)
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        if self.unit_axis is not None:
            shape.insert(self.unit_axis, 1)
        return tuple(shape[1:] if "*" in self.name else shape)

    def fuse(self, parts: Sequence[Any]) -> Any:
        """Arrays with the parts' last axes, joined along those."""
        if len(parts) == 1:
            return parts[0]
        runs = [part.reshape(*part.shape[:-1], self.runs, -1) for part in parts]
        return np.concatenate(runs, axis=-1).reshape(*parts[0].shape[:-1], -1)

    def join(self, parts: Sequence[Any]) -> dict[str, Any]:
        """The pieces by name, from the values of the parts."""
        whole = self.fuse(parts).swapaxes(-1, -2) if self.transposed else self.fuse(parts)
        pieces = whole.reshape(-1, *self.shape)
        return {name: pieces[index, ...] for index, name in enumerate(self.pieces)}

    def take(self, part: Part, pieces: Any) -> Any:
        """The value of one part, from the pieces, which are stacked along a new first axis.

        They may also be its codes or its scales, which have another length along the inputs.
        """
        whole = pieces if "*" in self.name else pieces[0, ...]
        if self.unit_axis is not None:
            whole = whole.squeeze(self.unit_axis)
        if self.transposed:
            whole = whole.swapaxes(-1, -2)
        if len(self.parts) == 1:
            return whole
        ends = np.cumsum([each.shape[-1] // self.runs for each in self.parts])
        runs = np.split(whole.reshape(*whole.shape[:-1], self.runs, -1), ends[:-1], axis=-1)
        return runs[self.parts.index(part)].reshape(*whole.shape[:-1], -1)


def tensors(config: ModelConfig, form: Names | None = None) -> Iterator[Tensor]:
    """The model's tensors, layer by layer. `form` is one of `Architecture.forms`, or the first."""
    kind = architecture_of(config)
    usual = [*(kind.forms[0] if form is None else form).items(), *kind.modules.items()]
    found: dict[str, Tensor] = {}
    for layer, unnamed in _parts(config).items():
        own = {} if layer is None else kind.in_layer(config, layer)
        for paths, theirs in _by_parameter([*own.items(), *usual]):
            if not all(path in unnamed for path in paths):
                continue
            parts = tuple(unnamed.pop(path) for path in paths)
            transposed = theirs.transposed
            if transposed is None:
                transposed = paths[0].endswith("/kernel") and (kind.transposed or layer is None)
            runs = config.heads if theirs.interleaved == "heads" else 1
            if theirs.interleaved == "columns":
                runs = parts[0].shape[-1]
            name = _full_name(kind, theirs.name).replace("#", str(layer))
            earlier = found[name].parts if name in found else ()
            found[name] = Tensor(name, (*earlier, *parts), transposed, runs, theirs.unit_axis)
        if unnamed:
            raise UserError(
                f"{kind.model_type} has no name for the parameter {min(unnamed)}; "
                "add one to its Architecture.modules"
            )
    yield from found.values()


def aliases(config: ModelConfig) -> dict[str, str]:
    """Maps the second name of each tied tensor to its first."""
    kind, pairs = architecture_of(config), {}
    modules = {ours: _full_name(kind, stored(its).name) for ours, its in kind.modules.items()}
    if config.tied_head and "head/dense" in modules:
        pairs[f"{modules['head/dense']}.weight"] = f"{modules['embed']}.weight"
    if {"head", "head/dense"} <= modules.keys():  # a head with a bias of its own
        pairs[f"{modules['head/dense']}.bias"] = f"{modules['head']}.bias"
    return {} if config.labels else {a: first for a, first in pairs.items() if a != first}


def canonical(kind: Architecture, name: str) -> str | None:
    """A tensor's name in current `transformers`; None for a buffer or an unused tensor."""
    if (renamed := kind.rename(name)) is None:
        return None
    given, _, leaf = renamed.rpartition(".")
    bare = given.removeprefix(f"{kind.prefix}.")
    if (module := kind.aliases.get(bare, given)) is None or _BUFFERS.search(f".{name}"):
        return None
    outermost = module.partition(".")[0]
    in_head = any(stored(its).name.partition(".")[0] == outermost for its in kind.modules.values())
    return _full_name(kind, f"{module if in_head else '~' + bare}.{_OLD_LEAVES.get(leaf, leaf)}")


def _parts(config: ModelConfig) -> dict[int | None, dict[str, Part]]:
    """Our parts by layer, and then by uncut path. Those outside the blocks have the layer None."""
    parts: dict[Any, dict[str, Part]] = collections.defaultdict(dict)
    for name, shape in weights.shapes(config).items():
        if name.startswith("blocks/"):
            for index, layer in enumerate(depths.layers_in(name, config.layers)):
                parts[layer][depths.uncut(name)] = Part(name, index, shape[1:])
        else:
            parts[None][name] = Part(name, None, shape)
    return {layer: parts[layer] for layer in (None, *range(config.layers))}


def _by_parameter(entries: list[tuple[str, str | Stored]]) -> Iterator[tuple[list[str], Stored]]:
    """What each entry may stand for: a parameter, or any of the usual parameters of a module."""
    for ours, theirs in entries:
        layout = stored(theirs)
        yield fused_parts(ours), layout
        for leaf, their_leaf in _LEAVES.items():
            yield fused_parts(f"{ours}/{leaf}"), layout._replace(name=f"{layout.name}.{their_leaf}")


def _full_name(kind: Architecture, name: str) -> str:
    return name.replace("~", f"{kind.prefix}.")
