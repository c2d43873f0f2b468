"""The folder that `python -m zoo prepare` writes. docs/data.md describes the format."""

import itertools
import json
import os
import pathlib
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from zoo.data import packing, tokenizers
from zoo.data.config import DataConfig
from zoo.data.readers import sources
from zoo.data.readers.records import Tally
from zoo.data.streams import Shard, Span, Stream
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.runtime import hub

FORMAT_VERSION = 1
MANIFEST, TOKENIZER = "prepared.json", "tokenizer"
_SPLITS = ("train", "held_out")


def exists(source: str) -> bool:
    return sources.is_local(source) and (pathlib.Path(source).expanduser() / MANIFEST).is_file()


def write(
    folder: pathlib.Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    tally: Tally,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[Stream, Stream]:
    """Tokenizes the source into the empty `folder`."""
    numbers = itertools.count()

    def new_file() -> IO[bytes]:
        return (folder / f"tokens-{next(numbers):05}.bin").open("w+b")

    documents = sources.read(config, tally)
    streams = packing.pack(documents, tokenizer, config.held_out, new_file, tally, on_progress)
    shards = sorted(folder.glob("tokens-*.bin"))
    for path in shards:  # so that a power cut can't leave a manifest with unwritten shards
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if tokenizer.name != tokenizers.BYTES:
        tokenizer.save(folder / TOKENIZER)
    dtype = packing.dtype_for(tokenizer.vocabulary)
    manifest = {
        "format_version": FORMAT_VERSION,
        "source": config.source,
        "tokenizer": tokenizer.name,
        "dtype": dtype.name,
        "documents": tally.documents,
        "shards": {path.name: path.stat().st_size // dtype.itemsize for path in shards},
        **{
            split: [[pathlib.Path(span.shard.name).name, *span[1:]] for span in stream.spans]
            for split, stream in zip(_SPLITS, streams, strict=True)
        },
        "fingerprints": dict(zip(_SPLITS, (each.fingerprint for each in streams), strict=True)),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    return streams


def read(source: str) -> tuple[Tokenizer, Stream, Stream]:
    folder = pathlib.Path(source).expanduser()
    manifest = hub.read_json(folder / MANIFEST)
    try:
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade precision-zoo"
            )
        is_bytes = manifest["tokenizer"] == tokenizers.BYTES
        tokenizer = tokenizers.load(tokenizers.BYTES if is_bytes else str(folder / TOKENIZER))
        dtype = {"uint8": np.uint8, "uint16": np.uint16, "uint32": np.uint32}[manifest["dtype"]]
        shards = {name: _shard(folder, name, dtype, n) for name, n in manifest["shards"].items()}
        spans = ([_span(shards[name], a, b) for name, a, b in manifest[split]] for split in _SPLITS)
        train, held_out = (Stream(each, tokenizer.vocabulary) for each in spans)
        for split, stream in zip(_SPLITS, (train, held_out), strict=True):
            if "fingerprints" in manifest and manifest["fingerprints"][split] != stream.fingerprint:
                raise UserError(
                    f"{source} doesn't hold the tokens that were prepared; copy or prepare it again"
                )
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({error!r}); prepare it again") from None
    return tokenizer, train, held_out


def _shard(folder: pathlib.Path, name: str, dtype: Any, length: int) -> Shard:
    path = folder / pathlib.Path(name).name
    if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise UserError(f"{path} doesn't hold its {length:,} tokens; copy or prepare it again")
    with path.open("rb") as file:
        return Shard(file, dtype, str(path))


def _span(shard: Shard, start: int, stop: int) -> Span:
    if not 0 <= start <= stop <= len(shard.ids):
        raise ValueError(f"tokens {start} to {stop} of {shard.name}")
    return Span(shard, int(start), int(stop))
