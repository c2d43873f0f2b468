"""The folder that `python -m zoo prepare` writes. docs/data.md describes the format."""

import contextlib
import itertools
import json
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from zoo.data import packing, tokenizers
from zoo.data.chat import corpus
from zoo.data.config import DataConfig
from zoo.data.readers import sources
from zoo.data.readers.records import Tally
from zoo.data.streams import Shard, Span, Stream
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.runtime import hub

# Version 2 adds conversations. Text is still written as version 1, which every release reads.
FORMAT_VERSION = 2
MANIFEST, TOKENIZER = "prepared.json", "tokenizer"
_SPLITS = ("train", "held_out")


def exists(source: str) -> bool:
    return sources.is_local(source) and (pathlib.Path(source).expanduser() / MANIFEST).is_file()


def holds_conversations(source: str) -> bool:
    return hub.read_json(pathlib.Path(source).expanduser() / MANIFEST).get("task") == "chat"


def write(
    folder: pathlib.Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    tally: Tally,
    on_progress: Callable[[], None] = lambda: None,
    *,
    for_encoder: bool = False,
) -> tuple[int, int]:
    """Tokenizes text into the empty `folder`. Returns the training and the held-out tokens."""
    numbers = itertools.count()

    def new_file() -> IO[bytes]:
        return (folder / f"tokens-{next(numbers):05}.bin").open("w+b")

    streams = packing.pack(config, tokenizer, new_file, tally, for_encoder, on_progress)
    size = packing.dtype_for(tokenizer.vocabulary).itemsize
    contents = {
        "format_version": 1,
        "shards": {p.name: p.stat().st_size // size for p in sorted(folder.glob("tokens-*.bin"))},
        **{
            split: [[pathlib.Path(span.shard.name).name, *span[1:]] for span in stream.spans]
            for split, stream in zip(_SPLITS, streams, strict=True)
        },
        "fingerprints": dict(zip(_SPLITS, (each.fingerprint for each in streams), strict=True)),
    }
    _finish(folder, config, tokenizer, tally, contents)
    return len(streams[0]), len(streams[1])


def write_conversations(
    folder: pathlib.Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    tally: Tally,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[int, int]:
    """As `write`, for a source of conversations."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("w+b")) for name in corpus.FILES]
        chats = corpus.write(config, tokenizer, files, tally, on_progress)
    contents = {
        "format_version": 2,
        "task": "chat",
        "fingerprints": dict(zip(corpus.FILES, chats.fingerprints(), strict=True)),
    }
    _finish(folder, config, tokenizer, tally, contents)
    held_out = int(chats.table["length"][chats.table["held_out"] != 0].sum())
    return len(chats.tokens) - held_out, held_out


def read(config: DataConfig, asked: Tokenizer) -> tuple[Tokenizer, Stream, Stream]:
    """A folder of text: the tokenizer to go on with, and the training and the held-out tokens."""
    with _opened(config, asked, "text") as (folder, manifest, own):
        dtype = {"uint8": np.uint8, "uint16": np.uint16, "uint32": np.uint32}[manifest["dtype"]]
        shards = {name: _shard(folder, name, dtype, n) for name, n in manifest["shards"].items()}
        spans = ([_span(shards[name], a, b) for name, a, b in manifest[split]] for split in _SPLITS)
        train, held_out = (Stream(each, own.vocabulary) for each in spans)
        for split, stream in zip(_SPLITS, (train, held_out), strict=True):
            if "fingerprints" in manifest and manifest["fingerprints"][split] != stream.fingerprint:
                raise _changed(config.source)
    # The run's own has the same ids, and the templates and special tokens of its model.
    return own if asked.name == tokenizers.BYTES or config.legacy else asked, train, held_out


def read_conversations(config: DataConfig, asked: Tokenizer) -> tuple[Tokenizer, corpus.Corpus]:
    with _opened(config, asked, "chat") as (folder, manifest, own), contextlib.ExitStack() as stack:
        if asked.name != tokenizers.BYTES and asked.chat_templates != own.chat_templates:
            raise _other("chat template", config)
        try:
            files = [stack.enter_context((folder / name).open("rb")) for name in corpus.FILES]
            chats = corpus.Corpus.of(files, own.vocabulary)
            found = chats.fingerprints()
        except (FileNotFoundError, ValueError):  # `UserError` too: a size or an id that can't be
            raise _changed(config.source) from None
        if found != [manifest["fingerprints"][name] for name in corpus.FILES]:
            raise _changed(config.source)
    return own if asked.name == tokenizers.BYTES else asked, chats


def _finish(
    folder: pathlib.Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    tally: Tally,
    contents: dict[str, Any],
) -> None:
    for path in folder.glob("*.bin"):  # so that a power cut can't leave a manifest without them
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if tokenizer.name != tokenizers.BYTES:
        tokenizer.save(folder / TOKENIZER)
    manifest = {
        "source": config.source,
        "tokenizer": tokenizer.name,
        "dtype": packing.dtype_for(tokenizer.vocabulary).name,
        "documents": tally.documents,
        **contents,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


@contextlib.contextmanager
def _opened(
    config: DataConfig, asked: Tokenizer, task: str
) -> Iterator[tuple[pathlib.Path, dict[str, Any], Tokenizer]]:
    """The folder, its manifest and its tokenizer. A failed lookup in the block counts as damage."""
    if config.held_out_config:
        raise config.error("held_out_source", "must be given to prepare, not after it")
    folder = pathlib.Path(config.source).expanduser()
    manifest = hub.read_json(folder / MANIFEST)
    try:
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{config.source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade precision-zoo"
            )
        if (held := manifest.get("task", "text")) != task:
            raise config.error("source", f"holds {held}, not {task}; train a decoder on it as that")
        is_bytes = manifest["tokenizer"] == tokenizers.BYTES
        own = tokenizers.load(tokenizers.BYTES if is_bytes else str(folder / TOKENIZER))
        if asked.name != tokenizers.BYTES and own.digest != asked.digest:
            raise _other("tokenizer", config)
        yield folder, manifest, own
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({error!r}); prepare it again") from None


def _other(what: str, config: DataConfig) -> UserError:
    return UserError(
        f"{config.source} was prepared with another {what} than {config.tokenizer}; "
        f"prepare it again with --config.data.tokenizer={config.tokenizer}"
    )


def _changed(source: str) -> UserError:
    return UserError(
        f"{source} doesn't hold the tokens that were prepared; copy or prepare it again"
    )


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
