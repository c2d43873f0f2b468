"""The folder that `python -m zoo prepare` writes.

- `tokens-00000.bin` and the later shards hold little-endian ids. A shard ends with the document
  that takes it past 2²⁹ tokens.
- `tokenizer/` holds the Hugging Face tokenizer, if there is one.
- `prepared.json` has `format_version`, `source`, `tokenizer`, `documents`, `dtype`, `shards` (each
  one's length), and `train` and `held_out` as lists of `[shard, start, stop]`. It may have
  `fingerprints` (a hash of each of those two), `settings` (the keys that the source was read with)
  and `split_rule`, which spares a mix the search for copies between sources that were split alike.

A folder of conversations or pairs has the files of `zoo.data.chat.corpus`, and no shards. Its
`prepared.json` has `task` and a fingerprint for each file, and no `shards`, `train` or `held_out`.
"""

import contextlib
import dataclasses
import itertools
import json
import pathlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from zoo.data import packing, tokenizers
from zoo.data.chat import corpus, templates
from zoo.data.config import MANIFEST, PREFERENCE, DataConfig
from zoo.data.readers import sources
from zoo.data.readers.records import Tally
from zoo.data.streams import Shard, Span, Stream
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.runtime import hub

FORMAT_VERSION = 2  # Version 1 is the same for text, and has no conversations.
TOKENIZER = "tokenizer"
_SPLITS = ("train", "held_out")
# These keys say how to read a source's files.
READING_KEYS = (
    *("text_field", "prompt_field", "completion_field", "ignored_fields"),
    *("chosen_field", "rejected_field"),
    *("columns", "quoted", "always_quoted", "split", "data_dir", "token_dtype"),
)
# These keys act only while a folder is written, so a run can't change them.
FIXED_KEYS = (*READING_KEYS, "held_out", "split_special_tokens", "date")


def exists(source: str) -> bool:
    return sources.is_local(source) and (pathlib.Path(source).expanduser() / MANIFEST).is_file()


def holds_conversations(source: str) -> bool:
    return _manifest(source).get("task") == "chat"


def share_held_out(source: str) -> float:
    """The value of `data.held_out` that leaves a folder as it is."""
    return float(_manifest(source).get("settings", {}).get("held_out", DataConfig.held_out))


def _manifest(source: str) -> dict[str, Any]:
    return hub.read_json(pathlib.Path(source).expanduser() / MANIFEST)


def write(
    folder: pathlib.Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    tally: Tally,
    *,
    for_encoder: bool = False,
) -> tuple[int, int]:
    """Tokenizes text into the empty `folder`. Returns the training and the held-out tokens."""
    numbers = itertools.count()

    def new_file() -> IO[bytes]:
        return (folder / f"tokens-{next(numbers):05}.bin").open("w+b")

    streams = packing.pack(config, tokenizer, new_file, tally, for_encoder)
    size = packing.dtype_for(tokenizer.vocabulary).itemsize
    contents = {
        "shards": {p.name: p.stat().st_size // size for p in sorted(folder.glob("tokens-*.bin"))},
        **{
            split: [[pathlib.Path(span.shard.name).name, *span[1:]] for span in stream.spans]
            for split, stream in zip(_SPLITS, streams, strict=True)
        },
        "fingerprints": dict(zip(_SPLITS, (each.fingerprint for each in streams), strict=True)),
        "split_rule": streams[0].split_rule,
    }
    _finish(folder, config, tokenizer, tally, contents)
    return len(streams[0]), len(streams[1])


def write_conversations(
    folder: pathlib.Path, config: DataConfig, tokenizer: Tokenizer, tally: Tally
) -> tuple[int, int]:
    """As `write`, for a source of conversations or of pairs."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("w+b")) for name in corpus.FILES]
        chats = corpus.write(config, tokenizer, files, tally)
    contents = {
        "task": _chat_task(config),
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
        rule = manifest.get("split_rule", "")
        train, held_out = (Stream(each, own.vocabulary, rule) for each in spans)
        for split, stream in zip(_SPLITS, (train, held_out), strict=True):
            if "fingerprints" in manifest and manifest["fingerprints"][split] != stream.fingerprint:
                raise _changed(config.source)
        _check_keys(config, manifest, len(held_out) / max(len(train) + len(held_out), 1))
    return _to_go_on_with(config, asked, own), train, held_out


def read_conversations(config: DataConfig, asked: Tokenizer) -> tuple[Tokenizer, corpus.Corpus]:
    opened = _opened(config, asked, _chat_task(config))
    with opened as (folder, manifest, own), contextlib.ExitStack() as stack:
        tokenizer = _to_go_on_with(config, asked, own)
        if tokenizer.chat_templates != own.chat_templates:
            raise UserError(
                f"{config.source} was prepared with another chat template than this run's; "
                "give prepare and the run the same data.tokenizer and data.chat_template"
            )
        try:
            files = [stack.enter_context((folder / name).open("rb")) for name in corpus.FILES]
            chats = corpus.Corpus.from_files(files, own.vocabulary, config)
            found = chats.fingerprints()
        except (FileNotFoundError, ValueError):  # A bad size or id raises a `ValueError` too.
            raise _changed(config.source) from None
        if found != [manifest["fingerprints"][name] for name in corpus.FILES]:
            raise _changed(config.source)
        _check_keys(config, manifest, float(np.mean(chats.table["held_out"] != 0)))
    return tokenizer, chats


def _chat_task(config: DataConfig) -> str:
    return PREFERENCE if config.task == PREFERENCE else "chat"


def _to_go_on_with(config: DataConfig, asked: Tokenizer, own: Tokenizer) -> Tokenizer:
    """The run's tokenizer, for its model's special tokens; or the folder's, if it names none."""
    if asked.name != tokenizers.BYTES or own.name == tokenizers.BYTES:
        return asked
    return tokenizers.from_config(dataclasses.replace(config, tokenizer=own.name))


def _check_keys(config: DataConfig, manifest: dict[str, Any], share: float) -> None:
    """Refuses a key that asks for other data than was prepared. `share` of that is held out."""
    settings = manifest.get("settings")
    if settings is None:  # Earlier releases recorded none, and only the share can be measured.
        settings = {key: getattr(config, key) for key in READING_KEYS if key != "split"}
        if config.held_out / 1.5 <= share <= config.held_out * 1.5:
            settings["held_out"] = config.held_out
    if not settings.get("date"):  # No template used the date, so any date will do.
        settings["date"] = config.date
    for key in FIXED_KEYS:
        if getattr(config, key) not in (getattr(DataConfig, key), settings.get(key)):
            was = f", which was prepared with {settings[key]!r}" if key in settings else ""
            raise config.error(
                key, f"can't change {config.source}{was}; leave it out, or give it to prepare"
            )


def _finish(
    folder: pathlib.Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    tally: Tally,
    contents: dict[str, Any],
) -> None:
    if tokenizer.name != tokenizers.BYTES or tokenizer.chat_templates:
        tokenizer.save(folder / TOKENIZER)
    settings = {key: getattr(config, key) for key in FIXED_KEYS}
    is_dated = "task" in contents and templates.tells_date(tokenizer)
    settings["date"] = config.day.isoformat() if is_dated else ""
    manifest = {
        "format_version": FORMAT_VERSION,
        "source": config.source,
        "tokenizer": tokenizer.name,
        "dtype": packing.dtype_for(tokenizer.vocabulary).name,
        "documents": tally.documents,
        "settings": settings,
        **contents,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


@contextlib.contextmanager
def _opened(
    config: DataConfig, asked: Tokenizer, task: str
) -> Iterator[tuple[pathlib.Path, dict[str, Any], Tokenizer]]:
    """The folder, its manifest and its tokenizer. A failed lookup in the block counts as damage."""
    if config.held_out_config:
        key = "held_out_source" if config.held_out_source else "held_out_split"
        raise config.error(key, "must be given to prepare, not after it")
    folder = pathlib.Path(config.source).expanduser()
    manifest = _manifest(config.source)
    try:
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{config.source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade precision-zoo"
            )
        if (held := manifest.get("task", "text")) != task:
            remedy = f"train a decoder on it with data.task={held}"
            raise config.error("source", f"holds {held}, not {task}; {remedy}")
        is_bytes = manifest["tokenizer"] == tokenizers.BYTES and not (folder / TOKENIZER).exists()
        own = tokenizers.load(tokenizers.BYTES if is_bytes else str(folder / TOKENIZER))
        if asked.name != tokenizers.BYTES and own.digest != asked.digest:
            raise UserError(
                f"{config.source} was prepared with another tokenizer than {config.tokenizer}; "
                f"prepare it again with --config.data.tokenizer={config.tokenizer}"
            )
        yield folder, manifest, own
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({error!r}); prepare it again") from None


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
