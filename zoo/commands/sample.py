"""Continues a prompt with a decoder, or answers it with --chat. --input takes a file of prompts.

For a setting that no flag gives, the model's generation_config.json comes before the default.
"""

import dataclasses
import json
import math
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from rich.progress import track

from zoo import config, pretrained
from zoo.commands import flag, options, row_files
from zoo.data.config import PROMPTS
from zoo.data.prompts import Prompter
from zoo.data.readers import formats
from zoo.data.readers.records import Tally
from zoo.errors import UserError
from zoo.models import Decoder
from zoo.models.generation import generate, stream
from zoo.models.sampling import Sampling, seeds_for
from zoo.pretrained import generation, origins
from zoo.runtime import atomic, memory, meshes, terminal

FLAGS = [
    *options.MODEL,
    flag.string("policy", None, "A run's own by default; fp32 with --chat, as an export has it."),
    *options.SERVING,
    flag.string("prompt", "", "The text to continue, or the user's turn."),
    flag.boolean("chat", False, "Put the prompt in the chat template, and print the answer."),
    flag.string("system", "", "The system prompt, with --chat."),
    flag.integer("tokens", 100, "The most to add.", 1),
    flag.number("temperature", 0.8, "0 takes the likeliest token.", 0),
    flag.integer("top_k", 0, "Sample among the k likeliest; 0: all.", 0),
    flag.number("top_p", 1, "Sample among the fewest likeliest with this total chance.", 0, 1),
    flag.integer("seed", 0, "Seeds the sampling.", 0, 2**31 - 1),
    flag.string("input", None, "A file of prompts, such as .jsonl or .csv; or one on each line."),
    flag.string("output", None, "A file for the answers to --input: new, or an earlier one."),
    flag.integer("batch_size", 8, "The prompts of --input that a device answers at a time.", 1),
]
KEYS = tuple(
    f"data.{key}"
    for key in ("text_field", "ignored_fields", "columns", "quoted", "always_quoted", "split")
)

_ANSWER = re.compile(rb'\{"row": 1, "answer": ')


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides, *KEYS)
    _check(values, overrides)
    has_files = values.input is not None or values.output is not None
    files = row_files.paths(values.input, values.output, _ANSWER, "answers") if has_files else None
    job = _Job(name, values, overrides)
    sizes = "--batch_size or --tokens" if files else "--tokens"
    with memory.as_user_error("sample", f"lower {sizes}, or give a narrower --policy"):
        if files:
            job.answer_file(*files)
        else:
            job.answer_prompt()


class _Job:
    """A model's tokenizer and settings. Its weights are loaded once the prompts are found good."""

    def __init__(self, name: str, values: flag.Values, overrides: flag.Overrides) -> None:
        self._name, self._values, self._overrides = name, values, overrides
        self._trained = origins.read(name).run
        if (model := self._trained.model).is_encoder:
            raise UserError(f"{name} is a {model.family}, which writes no text; use evaluate")
        self._tokenizer = pretrained.tokenizer(name, values.tokenizer)
        self._prompter = Prompter(self._tokenizer, chat=values.chat, system=values.system)
        stated = generation.read(name).stopping_at(self._tokenizer.end_of_document)
        if encoder := self._prompter.encoder:
            stated = stated.stopping_at(encoder.end_of_turn)
            if encoder.template.is_default and not stated.learned_chat:
                terminal.warn(f"{name} has no chat template, and wasn't trained on the default one")
        if stated.unused:
            terminal.warn(f"the model's {', '.join(stated.unused)} won't be applied")
        self._stops, self._settings = stated.stops, _sampling(values, stated.sampling())
        self._tokens = int(self._settings.pop("max_new_tokens"))

    def answer_prompt(self) -> None:
        """Prints the text as it is made."""
        values, tokenizer = self._values, self._tokenizer
        prompt = self._prompter.encode(values.prompt)
        if len(prompt) > (most := self._trained.model.max_length):
            terminal.warn(f"the model sees only the last {most:,} of the prompt's tokens")
        settings = self._tokens, values.seed, Sampling(**self._settings), self._stops
        pieces = stream(self._model(), [prompt], *settings)
        # A text is decoded with its prompt, since a token's spelling can depend on the one before.
        start, new = [] if values.chat else prompt, []
        out, shown = terminal.console(), 0
        try:
            for (piece,) in pieces:
                new += piece
                text = tokenizer.settled(start + new)[shown:]
                shown += len(text)
                terminal.write(out, text)
        except BaseException:
            if shown:
                terminal.write(out, "\n")
            raise
        terminal.write(out, tokenizer.decode(start + new)[shown:] + "\n")
        if values.chat and len(new) == self._tokens:
            terminal.warn(f"the answer was cut at --tokens={self._tokens}")

    def answer_file(self, source: pathlib.Path, target: pathlib.Path) -> None:
        """Writes a line for each row. One with an empty prompt gets null as its answer."""
        data, tally = config.override({}, self._overrides).data, Tally()
        records = row_files.records(source, dataclasses.replace(data, task=PROMPTS), tally)
        rows = [np.array(self._prompter.encode_row(each, tally), np.int32) for each in records]
        if not (prompts := [row for row in rows if row.size]):
            raise UserError(f"--input={self._values.input} has no prompts; give a file with some")
        while not (rows[-1].size or formats.has_rows(source)):
            rows.pop()  # The blank lines that end a text file are no rows.
        out, most = terminal.console(), self._trained.model.max_length
        counts = {
            "Rows with no prompt, whose answer is null": len(rows) - len(prompts),
            f"Prompts cut to their last {most:,} tokens": sum(len(row) > most for row in prompts),
        }
        for note in (*tally.notes(), *(f"{what}: {n:,}" for what, n in counts.items() if n)):
            terminal.say(out, note)

        cut = 0
        with atomic.file(target) as written, written.open("w", encoding="ascii") as file:
            answers = self._answers(prompts)
            shown = track(
                rows, "answering", console=out, transient=True, disable=not out.is_terminal
            )
            for number, row in enumerate(shown, 1):
                new = next(answers) if row.size else []
                text = self._text(row.tolist(), new) if row.size else None
                line = {"row": number, "answer": text, "cut": len(new) == self._tokens}
                file.write(json.dumps(line) + "\n")
                cut += len(new) == self._tokens
        if cut and self._values.chat:
            terminal.say(out, f"Answers cut at --tokens={self._tokens}: {cut:,}")
        noun = "answers" if len(prompts) > 1 else "answer"
        terminal.say(out, f"Wrote {len(prompts):,} {noun} to {self._values.output}")

    def _answers(self, prompts: list[Any]) -> Iterator[list[int]]:
        """The new ids for each prompt. They don't depend on how the prompts fall into batches."""
        model, size = self._model(), self._values.batch_size
        seeds = seeds_for(prompts, self._values.seed)
        if len(prompts) > size and jax.device_count() > 1:
            mesh = meshes.as_mesh(None)
            nnx.update(model, jax.device_put(nnx.state(model), meshes.replicated(mesh)))
            size *= mesh.size
        for start in range(0, len(prompts), size):
            batch, own = prompts[start : start + size], seeds[start : start + size]
            yield from generate(
                model, batch, self._tokens, seed=own, stop=self._stops, **self._settings
            )

    def _text(self, prompt: list[int], new: list[int]) -> str:
        """An answer, or what a continuation adds to its prompt's text."""
        start = [] if self._values.chat else prompt
        before, after = map(self._tokenizer.decode, (start, start + new))
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(new)

    def _model(self) -> Decoder:
        given = self._name, self._values, self._overrides, self._trained
        rounded = options.served_weights(self._name, self._values, self._overrides)
        model = options.trained_model(*given, rounded=rounded, as_exported=self._values.chat)
        assert isinstance(model, Decoder)
        return model


def _check(values: flag.Values, overrides: flag.Overrides) -> None:
    for name in ("temperature", "top_p"):
        if not math.isfinite(value := getattr(values, name)):
            raise UserError(f"--{name}={value} must be a finite number")
    for name in ("prompt", "system"):
        if any("\ud800" <= char <= "\udfff" for char in getattr(values, name)):
            raise UserError(f"--{name} isn't UTF-8 text; set the terminal's encoding to UTF-8")
    if values.system and not values.chat:
        raise UserError("--system is a chat's first turn; add --chat")
    if values.input and values.prompt:
        raise UserError("--prompt and --input both give prompts; give only one")
    if values.chat and not (values.prompt or values.input):
        raise UserError("--chat has nothing to answer; give a --prompt, or a file as --input")
    if overrides and not values.input:
        raise UserError(f"--config.{next(iter(overrides))} says how to read a file; give --input")


def _sampling(values: flag.Values, stated: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given come first, then the model's settings, then the defaults."""
    flags = {name: values[name] for name in ("temperature", "top_k", "top_p")}
    flags["max_new_tokens"] = values["tokens"]
    given = {key: each.value for key, each in flags.items() if each.present or key not in stated}
    return stated | given
