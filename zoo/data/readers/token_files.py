"""Ids that other trainers prepared: nanoGPT's `.bin`, and Megatron's `.bin` with its `.idx`."""

import os
import pathlib
import re
import struct
from typing import Any

import numpy as np

from zoo.data.config import DataConfig
from zoo.data.readers import files, sources
from zoo.data.streams import Shard, Span, Stream
from zoo.errors import UserError

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document bounds
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_HELD_OUT_NAME = "val.bin"


def find(source: str) -> list[pathlib.Path]:
    """The `.bin` files that `source` stands for; none if it is text."""
    if not sources.is_local(source):
        return []
    name = os.path.expanduser(source)
    if not os.path.exists(name) and os.path.exists(f"{name}.idx"):  # as Megatron names them
        source = f"{source}.idx"
    paths = [path for path in files.find(source) if path.suffix in (".bin", ".idx")]
    return list(dict.fromkeys(path.with_suffix(".bin") for path in paths))


def read(config: DataConfig, vocabulary: int) -> tuple[Stream, Stream]:
    """The training and the held-out ids: a held-out source, `val.bin`, or the end of each file."""
    paths = find(config.source)
    if own := [path for path in paths if re.fullmatch(r"tokens-\d{5}\.bin", path.name)]:
        raise UserError(
            f"{own[0]} is a shard from prepare; give its whole folder, with prepared.json in it"
        )
    if other := config.held_out_config:
        if not (held_out := find(other.source)):
            raise UserError(f"data.held_out_source={other.source} must be .bin, as data.source is")
    else:
        held_out = [path for path in paths if path.name == _HELD_OUT_NAME and len(paths) > 1]
    paths = [path for path in paths if not any(path.samefile(each) for each in held_out)]
    if not paths:
        raise UserError(f"all of data.source={config.source} is held out too; hold out other data")
    splits: tuple[list[Span], list[Span]] = ([], [])
    for path in paths:
        shard, cut = _open(path, config)
        splits[0].append(Span(shard, 0, len(shard.ids) if held_out else cut))
        splits[1].append(Span(shard, splits[0][-1].stop, len(shard.ids)))
    for path in held_out:
        shard, _ = _open(path, config)
        splits[1].append(Span(shard, 0, len(shard.ids)))
    return Stream(splits[0], vocabulary), Stream(splits[1], vocabulary)


def _open(path: pathlib.Path, config: DataConfig) -> tuple[Shard, int]:
    """The file, and where its held-out share would start."""
    index = path.with_suffix(".idx")
    if not path.is_file():
        raise UserError(f"{index} has no {path.name} beside it; copy both files")
    if index.is_file():
        return _open_indexed(path, index, config.held_out)
    with path.open("rb") as file:
        shard = Shard(file, config.token_dtype, str(path))
    if shard.ids.itemsize == 2 and shard.ids[:4096:2].any() and not shard.ids[1:4096:2].any():
        raise UserError(f"every second id in {path} is 0; set data.token_dtype=uint32")
    return shard, round(len(shard.ids) * (1 - config.held_out))


def _open_indexed(path: pathlib.Path, index: pathlib.Path, share: float) -> tuple[Shard, int]:
    with index.open("rb") as file:
        header = file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size)
    magic, version, code, count, bounds = _INDEX_HEADER.unpack(header)
    if magic != _INDEX_MAGIC or version != 1 or code not in _INDEX_DTYPES:
        raise UserError(f"{index} is no Megatron index of version 1; write it in the mmap format")
    if not (count and bounds) or index.stat().st_size < len(header) + 12 * count + 8 * bounds:
        raise UserError(f"{index} is empty or cut short; copy it again")

    def table(dtype: str, offset: int, length: int) -> Any:
        return np.memmap(index, dtype, "r", len(header) + offset, (length,))

    sizes, pointers = table("<i4", 0, count), table("<i8", 4 * count, count)
    documents = table("<i8", 12 * count, bounds)
    dtype = np.dtype(_INDEX_DTYPES[code])
    size = int(pointers[-1]) + int(sizes[-1]) * dtype.itemsize
    if path.stat().st_size != size:
        raise UserError(f"{path} doesn't have the {size:,} bytes that {index} lists; copy it again")
    with path.open("rb") as file:
        shard = Shard(file, dtype, str(path))
    # Move the cut back to the start of its document, unless that is the first document.
    cut = round(len(shard.ids) * (1 - share))
    sequence = np.searchsorted(pointers, cut * dtype.itemsize, side="right") - 1
    first = documents[np.searchsorted(documents, sequence, side="right") - 1]
    start = int(pointers[np.clip(first, 0, count - 1)]) // dtype.itemsize
    if not 0 <= start <= cut:
        raise UserError(f"{index} is damaged, with its entries out of order; copy it again")
    return shard, start or cut
