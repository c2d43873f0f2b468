"""Reads a published model's config and safetensors."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import pathlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from policies.extend import depths
from zoo.errors import UserError
from zoo.models import ModelConfig, formats, lazy, weights
from zoo.models.formats import Format
from zoo.models.lazy import Lazy
from zoo.pretrained.huggingface import codes, configs, files, names, schemes
from zoo.pretrained.huggingface.codes import Coded
from zoo.pretrained.huggingface.files import Place
from zoo.runtime import hub

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# An encoder may be published without these, and gets new ones to train.
_HEADS = ("head/", "pooler/")


def is_published(name: str) -> bool:
    """Whether `name` is a Hugging Face folder or Hub name, or GGUF, and not a run of ours."""
    folder = pathlib.Path(name).expanduser()
    if folder.is_dir():
        their_config = (folder / "config.json").exists() and not (folder / "checkpoints").is_dir()
        return any(folder.glob("*.safetensors")) or their_config or _is_gguf(name)
    return hub.is_hub_name(name) or _is_gguf(name)


class Published:
    """A model in a folder or on the Hub. An unsupported one is refused before its weights load."""

    def __init__(self, name: str) -> None:
        self.name = name
        if _is_gguf(name):
            raise UserError(f"{name} is in GGUF, which can't be loaded; use {schemes.REMEDY}")
        theirs = hub.read_json(hub.require(name, "config.json"))
        try:
            self._schemes = schemes.read(theirs)
            self._shape = configs.read(theirs)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise UserError(f"{name}: config.json has a wrong value ({error}); mend it") from None
        self._architecture = configs.architecture_of(self._shape)
        self.model_type: str = theirs["model_type"]

    @functools.cached_property
    def declared(self) -> ModelConfig:
        """`config`, as far as `config.json` tells it. This downloads no weights."""
        if not self._schemes:
            return self._shape
        return _with_formats(self._shape, list(names.tensors(self._shape)), self._stated_format)

    @functools.cached_property
    def config(self) -> ModelConfig:
        config = self._shape
        if head := self._architecture.modules.get("next_sentence"):
            config = dataclasses.replace(config, next_sentence=f"{head}.weight" in self._places)
        if not self._schemes:
            return config
        return _with_formats(config, self._tensors(config), self._format_in_files)

    @property
    def note(self) -> str:
        """What to tell the user if a server would compute differently with these weights."""
        if not (self._schemes and self._schemes.has_activations):
            return ""
        return f"A server quantizes the activations of {self.name} too; here they follow the policy"

    def weights(self) -> weights.Weights:
        """All of `lazy_weights` at once, in float32."""
        return lazy.read_all(self.lazy_weights())

    def lazy_weights(self) -> dict[str, Lazy]:
        """The weights by our names, with their shapes checked. An encoder's heads may be missing.

        A quantized one is a `FrozenArray`. Those that were published in bfloat16 are read in it,
        and any others in float32.
        """
        config, unread = self.config, self._without_aliases()
        sources, wide = collections.defaultdict(list), set[str]()
        for tensor in self._tensors(config):
            is_optional = config.is_encoder and tensor.parts[0].name.startswith(_HEADS)
            if is_optional and not codes.tensors_of(tensor.name, unread):
                continue
            places = self._take(unread, tensor)
            for part in tensor.parts:
                sources[part.name].append((tensor, part, places))
            if any(isinstance(x, Place) and x.dtype != files.BFLOAT16 for x in places):
                wide.update(part.name for part in tensor.parts)
        shapes, found = weights.shapes(config), {}
        for name, its in sources.items():
            like = jax.ShapeDtypeStruct(shapes[name], "float32" if name in wide else "bfloat16")
            format = formats.of_weight(config.published_formats, name)
            found[name] = _unread(format.like(name, like.shape) if format else like, its)
        self._take_pooler(unread, found)
        if extra := [name for name in unread if not self._architecture.unused(config, name)]:
            raise UserError(
                f"{self.name} has a tensor {unread[min(extra)].key} that its config.json has no "
                "place for; use the config that belongs to these weights"
            )
        return found

    def fingerprint(self) -> str:
        """Changes if any weight does, however the files divide them. It reads them all."""
        digest = hashlib.sha256()
        for name, place in sorted(self._places.items()):
            digest.update(f"{name} {zlib.crc32(place.load().reshape(-1).view(np.uint8))}".encode())
        return digest.hexdigest()

    def _tensors(self, config: ModelConfig) -> list[names.Tensor]:
        """The model's tensors, in the form of which the files have the most."""

        def count(form: list[names.Tensor]) -> int:
            return sum(bool(codes.tensors_of(next(t.pieces), self._places)) for t in form)

        return max((list(names.tensors(config, x)) for x in self._architecture.forms), key=count)

    def _stated_format(self, tensor: names.Tensor) -> Format | None:
        """The format that `config.json` implies. Routers are taken to be wide, as is usual."""
        assert self._schemes
        if not (kind := _class_of(tensor)) or "/router/" in tensor.parts[0].name:
            return None
        scheme = self._schemes.stated(next(tensor.pieces).removesuffix(".weight"), kind)
        return scheme.format if scheme else None

    def _format_in_files(self, tensor: names.Tensor) -> Format | None:
        return next((coded.format for coded in self._coded(tensor)), None)

    def _coded(self, tensor: names.Tensor) -> list[Coded]:
        """Each of a tensor's pieces, if it is quantized; and otherwise none."""
        if not self._schemes:
            return []
        # A damaged config may ask for billions of experts, and no more than this can be there.
        pieces, places = list(itertools.islice(tensor.pieces, len(self._places) + 1)), self._places
        if not (quantized := [piece for piece in pieces if codes.is_quantized(piece, places)]):
            return []
        if not (kind := _class_of(tensor)):
            raise UserError(
                f"{self.name}: {tensor.name} is quantized, and only dense layers, experts and "
                "plain embeddings can be; use a model that leaves it wide"
            )
        candidates = self._schemes.candidates(pieces[0].removesuffix(".weight"), kind)
        form = {"shape": _as_coded(tensor).shape, "is_transposed": _as_coded(tensor) != tensor}
        found = [codes.under(candidates, piece, places, **form) for piece in quantized]
        if quantized != pieces or len({coded.format for coded in found}) > 1:
            raise UserError(
                f"{self.name}: some of the experts {tensor.name} are missing, or differ in their "
                "format; use a whole model that has one format for them all"
            )
        return found

    def _without_aliases(self) -> dict[str, Place]:
        """The places, with each tied tensor under its first name alone."""
        places = dict(self._places)
        for alias, first in names.aliases(self.config).items():
            if alias not in places:
                continue
            place = places.pop(alias)
            # An untied head computes with the bias under this name, so the other may be stale.
            if not self.config.tied_head:
                places[first] = place
            other = places.setdefault(first, place)
            if other != place and not np.array_equal(other.load(), place.load()):
                raise UserError(
                    f"{self.name}: {alias} differs from {first}, to which it is tied; "
                    "set tie_word_embeddings to false in config.json, or drop the wrong one"
                )
        return places

    def _take(self, unread: dict[str, Place], tensor: names.Tensor) -> Sequence[Place | Coded]:
        """Takes a tensor's pieces out of `unread`, with any scales that belong to them."""
        if not (coded := self._coded(tensor)):
            return [self._pop(unread, piece, tensor.shape) for piece in tensor.pieces]
        for piece in tensor.pieces:
            for name in codes.tensors_of(piece, unread).values():
                del unread[name]
        return coded

    def _pop(self, unread: dict[str, Place], name: str, shape: tuple[int, ...]) -> Place:
        """Takes a tensor's place out of `unread`. Refuses one that is missing or misshapen."""
        if name not in unread:
            raise UserError(f"{self.name} has no tensor {name}; save the whole model")
        place = unread.pop(name)
        place.check_dtype()
        if place.shape != shape:
            raise UserError(
                f"{self.name}: {name} has shape {place.shape}, and config.json makes "
                f"it {shape}; use the config that belongs to these weights"
            )
        return place

    def _take_pooler(self, unread: dict[str, Place], found: dict[str, Any]) -> None:
        """Keeps the pooler of a BERT that has no head on it, for a new classifier to start from."""
        for theirs, ours in (("weight", "kernel"), ("bias", "bias")):
            if place := unread.pop(f"{self._architecture.prefix}.pooler.dense.{theirs}", None):
                place.check_dtype()
                found[f"pooler/{ours}"] = lazy.as_lazy(place.load().T.astype(np.float32))

    @functools.cached_property
    def _places(self) -> dict[str, Place]:
        """Where each tensor lies, by its canonical name."""
        kind = self._architecture
        found = (place for path in self._files() for place in files.places_in(path))
        if self._schemes:
            found = (place for place in found if not codes.OF_ACTIVATIONS.search(place.key))
        return {name: place for place in found if (name := names.canonical(kind, place.key))}

    def _files(self) -> list[pathlib.Path]:
        if single := hub.find(self.name, WEIGHTS):
            return [single]
        if not (index := hub.find(self.name, INDEX)):
            raise UserError(
                f"{self.name} has no {WEIGHTS}, and pickled weights such as pytorch_model.bin "
                "are never read; save it again with save_pretrained in transformers"
            )
        listed = hub.read_json(index).get("weight_map")
        shards = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
        if not shards or any(pathlib.Path(shard).name != shard for shard in shards):
            raise UserError(f"{index} must have a weight_map of files beside it; fetch it again")
        return [hub.require(self.name, shard) for shard in shards]


def _is_gguf(name: str) -> bool:
    """Whether `name` is a GGUF file, or a folder or a Hub repository with only those."""
    path = pathlib.Path(name).expanduser()
    if path.is_dir():
        is_other = any(path.glob("*.safetensors")) or (path / "checkpoints").is_dir()
        return any(path.glob("*.gguf")) and not is_other
    if hub.is_hub_name(name) and name.lower().endswith("-gguf"):
        return not any(file.endswith(".safetensors") for file in hub.listing(name))
    return name.lower().endswith(".gguf")


def _class_of(tensor: names.Tensor) -> str:
    """The class of a tensor's module in PyTorch; empty unless it is one that may be quantized."""
    if tensor.spans_layers or tensor.unit_axis is not None or len(tensor.shape) < 2:
        return ""
    leaf = tensor.parts[0].name.rpartition("/")[2]
    return {"kernel": "Linear", "embedding": "Embedding"}.get(leaf, "")


def _as_coded(tensor: names.Tensor) -> names.Tensor:
    """`Coded` has each kernel as [out, in], even where a wide one isn't."""
    return tensor._replace(transposed=_class_of(tensor) == "Linear")


def _with_formats(
    config: ModelConfig,
    tensors: list[names.Tensor],
    format_of: Callable[[names.Tensor], Format | None],
) -> ModelConfig:
    found: dict[str, list[Format | None]] = collections.defaultdict(lambda: [None] * config.layers)
    for tensor in tensors:
        format = format_of(tensor)
        for name, slot, _ in tensor.parts:
            layers = depths.layers_in(name, config.layers)
            for layer in layers if slot is None else [layers[slot]]:
                found[depths.uncut(name)][layer] = format
    return dataclasses.replace(config, published_formats=formats.listed(found))


def _stacked(pieces: Sequence[Any]) -> Any:
    """`np.stack`, which doesn't copy a lone tensor. That may be a whole embedding."""
    return np.stack(pieces) if len(pieces) > 1 else pieces[0][None]


def _unread(like: Any, sources: list[Any]) -> Lazy:
    """One of our parameters. For each layer, `sources` has the arguments of `ours`."""

    def ours(tensor: names.Tensor, part: names.Part, places: list[Any]) -> Any:
        if isinstance(places[0], Coded):
            arrays = zip(*(place.load() for place in places), strict=True)
            taken = [_as_coded(tensor).take(part, _stacked(pieces)) for pieces in arrays]
            return jax.tree.unflatten(jax.tree.structure(like), taken)
        if tensor.spans_layers:  # It may be gigabytes, of which each layer needs a few columns.
            return np.array(tensor.take(part, places[0].mapped()[None]), like.dtype)
        pieces = [place.load().astype(like.dtype, copy=False) for place in places]
        return tensor.take(part, _stacked(pieces))

    def read(layer: lazy.Layer) -> Any:
        if layer is not None:
            return jax.tree.map(lambda array: array[None], ours(*sources[layer]))
        return np.stack([ours(*source) for source in sources]) if is_stacked else ours(*sources[0])

    is_stacked = sources[0][1].slot is not None
    return Lazy(like, read)
