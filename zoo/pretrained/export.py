"""An export: a folder for `transformers`, vLLM or PEFT, or a GGUF file for llama.cpp.

The command and `Trainer.export` share this path. On several hosts, all take it and one writes.
"""

import contextlib
import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from policies.extend import unknown
from zoo.checkpoints import workdir
from zoo.config import Run
from zoo.errors import UserError
from zoo.models.rounding import NONE
from zoo.pretrained import card, compressed, credits, gguf, served, text_files
from zoo.pretrained.huggingface import configs, writing
from zoo.pretrained.huggingface.writing import Unread
from zoo.runtime import atomic, hosts

DTYPES = ("float32", "bfloat16")
SUFFIX = ".gguf"


class Export:
    """One export. Making it checks all that can be checked without reading a weight.

    Args:
      output: a new folder, or a new file that ends in `SUFFIX`.
      run: the model's run.
      source: the name of the model that the tokenizer and the licence come from; empty for none.
      quantize: as for `served.rounding`.
      dtype: that of the weights that aren't rounded.
      tokenizer: one to use in place of that of `source`.
      is_tuned: whether the weights have been trained since `source`.

    Attributes:
      dtype: what to pass to `served`; None for its default.
      card: the model card.
    """

    def __init__(
        self,
        output: str,
        run: Run,
        source: str,
        *,
        quantize: Any = None,
        dtype: str | None = None,
        tokenizer: str = "",
        is_tuned: bool = False,
    ) -> None:
        if dtype not in (None, *DTYPES):
            raise UserError(unknown("dtype", dtype, DTYPES))
        configs.write(run.model)
        self.is_gguf = is_gguf(output)
        self.rounding = rounding = served.rounding(run, quantize)
        self._check_formats(output)
        self.dtype = dtype or (None if self.is_gguf or rounding.formats else "float32")
        is_compressed = bool(rounding.formats) and not self.is_gguf
        self._layout = compressed.Layout(rounding) if is_compressed else None
        credit = credits.Credit()
        with hosts.together():
            if hosts.is_first():
                self._target = _new_file(output) if self.is_gguf else new_folder(output)
                self.text = text_files.read(source, run.model, tokenizer)
                if self.is_gguf:
                    gguf.check(run.model, self.text.tokenizer)
                credit = credits.find(source, is_tuned=is_tuned)
        self._warnings = _untrained_for(run, rounding)
        if self._layout:
            self._warnings += self._layout.notes
        trained = ["It was trained through this rounding"] if rounding.is_trained_for else []
        self.card = card.Card(
            run.model,
            credit,
            card.GGUF if self.is_gguf else card.TRANSFORMERS,
            rounding.used,
            self.dtype or "bfloat16",
            [*trained, *self._warnings],
        )

    def write(self, weights: served.Served) -> None:
        """Writes the whole model. It appears whole, with its card, or not at all."""
        others = (x for name, x in weights.weights.items() if name not in self.rounding.formats)
        dtypes = sorted({str(weight.dtype) for weight in others})
        self.card = dataclasses.replace(self.card, dtype=" and ".join(dtypes))
        tensors = self._layout.tensors(weights) if self._layout else weights.tensors()
        _on_first_host(self._write_file if self.is_gguf else self._write_folder, tensors)

    @contextlib.contextmanager
    def folder(self) -> Iterator[pathlib.Path]:
        """Yields a folder to put the weights in. If the block succeeds, it adds all the rest."""
        with atomic.folder(self._target) as folder:
            yield folder
            self.text.write(folder, self.rounding.config)
            self._describe(lambda name, content: _created(folder / name, content))

    def record(self, losses: Mapping[str, float]) -> None:
        """Adds `losses` to the card that has been written."""
        self.card = dataclasses.replace(self.card, losses=losses)
        if hosts.is_first():
            with atomic.file(self._target_card) as written:
                written.write_text(self.card.text(), "utf-8")

    @property
    def warnings(self) -> list[str]:
        """What the user may not expect."""
        found = list(self._warnings)
        if problem := self.card.credit.problem:
            found.append(f"The export may lack its base model's licence: {problem}")
        return found

    @property
    def beside(self) -> list[str]:
        """The names of the files that were written beside a GGUF file."""
        return [self._target_card.name, *self.card.licence_files.values()] if self.is_gguf else []

    def _check_formats(self, output: str) -> None:
        held = gguf.FORMATS if self.is_gguf else compressed.FORMATS
        for format in (name for name in self.rounding.used if name not in held):
            other = "a folder" if self.is_gguf else f"a file that ends in {SUFFIX}"
            raise UserError(
                f"{output} can't hold {format}; export to {other}, or quantize to "
                f"{', '.join(held)} or {NONE}"
            )

    def _write_folder(self, tensors: Mapping[str, Unread]) -> None:
        more = dict(self.text.stated.token_ids)
        if self._layout:
            more |= self._layout.settings()
        with self.folder() as folder:
            # The kernels for quantized weights compute in 16 bits.
            dtype = "bfloat16" if self._layout else self.card.dtype
            writing.write_config(folder, self.rounding.config, dtype, more)
            writing.write_tensors(folder, tensors)

    def _write_file(self, tensors: Mapping[str, Unread]) -> None:
        target, text = self._target, self.text
        with contextlib.ExitStack() as undo:

            def put_beside(name: str, content: bytes) -> pathlib.Path:
                """A file that is there already stays, and this one gets a number."""
                for number in itertools.count(1):
                    mark = "" if number == 1 else f"-{number}"
                    path = target.with_name(f"{target.stem}{mark}.{name}")
                    with contextlib.suppress(FileExistsError):
                        path.touch(exist_ok=False)
                        break
                undo.callback(path.unlink)
                return _created(path, content)

            with atomic.file(target) as written:
                gguf.write(
                    written,
                    self.rounding.config,
                    tensors,
                    tokenizer=text.tokenizer,
                    template=text.template,
                    stated=text.stated,
                    name=target.stem,
                )
                self._describe(put_beside)
                _new_file(str(target))  # Something may have been put there meanwhile.
            undo.pop_all()

    def _describe(self, put: Callable[[str, bytes], pathlib.Path]) -> None:
        """Writes the licence and the card. `put(name, content)` says where it has put a file."""
        copies = {name: put(name, x).name for name, x in self.card.credit.files.items()}
        self.card = dataclasses.replace(self.card, licence_files=copies)
        name = put(credits.CARD, self.card.text().encode()).name
        self._target_card = self._target.with_name(name) if self.is_gguf else self._target / name


def check(run: Run) -> None:
    """Refuses a run whose `serving` no file could hold. It needs no weights."""
    rounding = served.rounding(run)
    if not rounding.formats:
        return
    if set(rounding.used) <= set(compressed.FORMATS):
        compressed.Layout(rounding)
    elif set(rounding.used) <= set(gguf.FORMATS):
        for tensor in writing.exported(rounding.config):
            rounding.format_of(tensor)
    else:
        raise UserError(
            f"no file holds {' and '.join(rounding.used)} together; a GGUF file has "
            f"{', '.join(gguf.FORMATS)}, and a folder {', '.join(compressed.FORMATS)}"
        )


def is_gguf(output: str) -> bool:
    """Whether `output` names a GGUF file. A slash at its end doesn't count, as in a `Path`."""
    return output.rstrip("/").lower().endswith(SUFFIX)


def new_folder(name: str) -> pathlib.Path:
    """The path of `name`. Refuses one that isn't a new or empty local folder."""
    if workdir.is_remote(name):
        raise UserError(f"{name} must be a local folder; copy it there afterwards")
    target = pathlib.Path(name).expanduser().resolve()
    if not atomic.is_vacant(target):
        raise UserError(f"{name} already exists; give a new folder, or delete it")
    return target


def _new_file(name: str) -> pathlib.Path:
    if workdir.is_remote(name):
        raise UserError(f"{name} must be a local file; copy it there afterwards")
    if (target := pathlib.Path(name).expanduser().resolve()).exists():
        raise UserError(f"{name} already exists; give a new file, or delete it")
    return target


def _created(path: pathlib.Path, content: bytes) -> pathlib.Path:
    path.write_bytes(content)
    return path


def _untrained_for(run: Run, rounding: served.Rounding) -> list[str]:
    if rounding.is_trained_for or not run.policy.serves:
        return []
    trained = " and ".join(served.rounding(run).used)
    return [f"These aren't the weights that it was trained for, which are in {trained}"]


def _on_first_host(
    write: Callable[[Mapping[str, Unread]], None], tensors: Mapping[str, Unread]
) -> None:
    """Calls `write` on the first host. The others help to read each tensor that it asks for."""

    def announced(name: str) -> Any:
        hosts.gather(name)
        return tensors[name].read()

    failure = None
    asked = {x: each._replace(read=functools.partial(announced, x)) for x, each in tensors.items()}
    if hosts.is_first():
        try:
            write(asked)
        except (UserError, OSError) as error:
            failure = error
        hosts.gather(None)
    else:
        while name := hosts.gather(None)[0]:
            with contextlib.suppress(UserError):  # The first host gets the same, and reports it.
                tensors[name].read()
    with hosts.together():
        if failure:
            raise failure
