"""Reads a published model's config and safetensors."""

import collections
import dataclasses
import functools
import hashlib
import pathlib
import zlib
from typing import Any

import jax
import numpy as np

from zoo.errors import UserError
from zoo.models import ModelConfig, lazy, weights
from zoo.models.lazy import Lazy
from zoo.pretrained.huggingface import configs, files, names
from zoo.pretrained.huggingface.files import Place
from zoo.runtime import hub

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# An encoder may be published without these, and gets new ones to train.
_HEADS = ("head/", "pooler/")


def is_published(name: str) -> bool:
    """Whether `name` is a Hugging Face folder or Hub name, and not a run of ours."""
    folder = pathlib.Path(name).expanduser()
    if folder.is_dir():
        their_config = (folder / "config.json").exists() and not (folder / "checkpoints").is_dir()
        return any(folder.glob("*.safetensors")) or their_config
    return hub.is_hub_name(name)


class Published:
    """A model in a folder or on the Hub. An unsupported one is refused before its weights load."""

    def __init__(self, name: str) -> None:
        self.name = name
        theirs = hub.read_json(hub.require(name, "config.json"))
        try:
            self.declared = configs.read(theirs)  # `config` may need the weights' names too
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise UserError(f"{name}: config.json has a wrong value ({error}); mend it") from None
        self._architecture = configs.architecture_of(self.declared)
        self.model_type: str = theirs["model_type"]

    @functools.cached_property
    def config(self) -> ModelConfig:
        if not (head := self._architecture.modules.get("next_sentence")):
            return self.declared
        return dataclasses.replace(self.declared, next_sentence=f"{head}.weight" in self._places)

    def weights(self) -> weights.Weights:
        """All of `lazy_weights` at once, in float32."""
        return lazy.read_all(self.lazy_weights())

    def lazy_weights(self) -> dict[str, Lazy]:
        """The weights by our names, with their shapes checked. An encoder's heads may be missing.

        Those that were published in bfloat16 are read in it, and any others in float32.
        """
        config, unread = self.config, self._without_aliases()
        sources, wide = collections.defaultdict(list), set[str]()
        for tensor in self._tensors():
            is_optional = config.is_encoder and tensor.parts[0].name.startswith(_HEADS)
            if is_optional and tensor.name not in unread:
                continue
            places = [self._pop(unread, piece, tensor.shape) for piece in tensor.pieces]
            for part in tensor.parts:
                sources[part.name].append((tensor, part, places))
            if any(place.dtype != files.BFLOAT16 for place in places):
                wide.update(part.name for part in tensor.parts)
        shapes = weights.shapes(config)
        found = {
            name: _unread(shapes[name], np.float32 if name in wide else files.BFLOAT16, its)
            for name, its in sources.items()
        }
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

    def _tensors(self) -> list[names.Tensor]:
        """The model's tensors, in the form of which the files have the most."""
        forms = (list(names.tensors(self.config, form)) for form in self._architecture.forms)
        return max(forms, key=lambda form: sum(next(t.pieces) in self._places for t in form))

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
                found[f"pooler/{ours}"] = lazy.as_lazy(place.load().T.astype(np.float32))

    @functools.cached_property
    def _places(self) -> dict[str, Place]:
        """Where each tensor lies, by its canonical name."""
        kind = self._architecture
        found = (place for path in self._files() for place in files.places_in(path))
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


def _unread(shape: tuple[int, ...], dtype: Any, sources: list[Any]) -> Lazy:
    """One of our parameters. For each layer, `sources` has the arguments of `ours`."""

    def ours(tensor: names.Tensor, part: names.Part, places: list[Place]) -> Any:
        if tensor.spans_layers:  # It may be gigabytes, of which each layer needs a few columns.
            return np.array(tensor.take(part, places[0].mapped()[None]), dtype)
        pieces = [place.load().astype(dtype, copy=False) for place in places]
        # Stacking would copy a lone tensor, which may be a whole embedding.
        return tensor.take(part, np.stack(pieces) if len(pieces) > 1 else pieces[0][None])

    def read(layer: lazy.Layer) -> Any:
        if layer is not None:
            return ours(*sources[layer])[None]
        return np.stack([ours(*source) for source in sources]) if is_stacked else ours(*sources[0])

    is_stacked = sources[0][1].slot is not None
    return Lazy(jax.ShapeDtypeStruct(shape, dtype), read)
