"""Generating text for a batch of prompts. A row never depends on the others.

The tokens are made by a loop on the device, in `decoding.py`. It returns to the host a few times a
second, so that text can be shown, Ctrl-C is heard, and the cache grows only when it must.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from zoo.errors import UserError
from zoo.models import decoding, rounding
from zoo.models.decoder import Cache, Decoder
from zoo.models.decoding import Decoding, Rows
from zoo.models.sampling import Sampling, key_data, seeds_for

# A cache's capacity is a power of two between these, and past them a multiple of the second.
_LEAST_CAPACITY, _MOST_GROWTH = 128, 8192
_SECONDS = 0.2  # how long the device's loop should run before it returns
_STEPS_ON_SEVERAL_HOSTS = 16  # Hosts must make the same calls, so they can't go by their clocks.


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    tokens: int = 100,
    temperature: float = 0.8,
    seed: int | Sequence[int] = 0,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    stop: int | Collection[int] | None = None,
) -> list[list[int]]:
    """Continues a batch of prompts. Each gets the tokens that it would get alone.

    The sampling settings are those of `transformers`, and act in its order. When a text outgrows
    the model's `max_length`, the model goes on from the last half of what it could see.

    Where two tokens nearly tie, rounding decides. So another batch size may choose the other token,
    and so may a float32 export of a model that computes under a narrow policy.

    The cache has the compute dtype, and grows in steps as the texts do, so a high `tokens` costs
    nothing until it is used. Each batch size and each size of the cache is compiled once.

    Args:
      model: a decoder, under any policy, on one device or on a mesh. It is not modified. Under
        a policy with `serving`, each call first makes a rounded copy of its weights.
      prompts: a list of token ids for each prompt. Their lengths may differ.
      tokens: the most tokens to add to a prompt.
      temperature: divides the logits. 0 takes the likeliest token.
      seed: one seed for all prompts, or a seed for each. A prompt's random numbers depend on its
        seed and its tokens. Under one seed, each further copy of a prompt gets numbers of its own,
        and so another answer than the first.
      top_k: samples among the k likeliest tokens; 0 for all.
      top_p: samples among the fewest likeliest tokens that together have this probability.
      min_p: leaves out tokens with less than this share of the likeliest one's probability.
      repetition_penalty: above 1, it makes the tokens that a text already has less likely.
      stop: an id, or several, at which a text ends. It is left out of the result.

    Returns:
      The new ids for each prompt.

    Examples:
      >>> import zoo
      >>> from flax import nnx
      >>> from zoo import models
      >>> config = models.ModelConfig(layers=1, width=16).completed(vocabulary=32, length=8)
      >>> model = models.build(config, nnx.Rngs(0))
      >>> [len(new) for new in zoo.generate(model, [[5, 9, 7], [3]], tokens=4)]
      [4, 4]
    """
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    prompts = list(prompts)
    answers: list[list[int]] = [[] for _ in prompts]
    for pieces in stream(model, prompts, tokens, seed, sampling, stop):
        for answer, piece in zip(answers, pieces, strict=True):
            answer += piece
    return answers


def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    seed: int | Sequence[int],
    sampling: Sampling,
    stop: int | Collection[int] | None,
) -> Iterator[list[list[int]]]:
    """As `generate`, but it yields each prompt's next few ids as soon as they are made."""
    texts, sampling = _checked_prompts(model, prompts), sampling.checked()
    if not 0 <= tokens <= 2**31:
        raise UserError(f"tokens={tokens} must be from 0 to 2**31")
    tokens, seeds = int(tokens), seeds_for(texts, seed)
    if not texts:
        return
    model = rounding.rounded_once(model)
    batch, made, steps = _Batch(model, texts, seeds, sampling, stop), 0, 1
    while made < tokens and batch.going:
        steps = min(steps, tokens - made, batch.make_room(tokens - made))
        began = time.perf_counter()
        pieces = batch.write(made, steps)
        made += steps
        if batch.programs.mesh.is_multi_process:
            steps = _STEPS_ON_SEVERAL_HOSTS
        else:
            in_time = round(steps * _SECONDS / (time.perf_counter() - began))
            steps = min(max(in_time, 1), decoding.MOST_STEPS)
        yield pieces


def capacity_for(length: int) -> int:
    """The capacity of the cache for a text of `length`. Each capacity is compiled for anew."""
    if length > _MOST_GROWTH:
        return -(-length // _MOST_GROWTH) * _MOST_GROWTH
    return max(decoding.power_of_two(length), _LEAST_CAPACITY)


class _Batch:
    """The host's side of a batch: its texts, and how much of each is in the cache.

    Attributes:
      going: for each row that hasn't ended, the part of its text that the model sees.
    """

    def __init__(
        self,
        model: Decoder,
        texts: list[list[int]],
        seeds: list[int],
        sampling: Sampling,
        stop: Any,
    ) -> None:
        self.programs, self._count = Decoding(model, len(texts)), len(texts)
        self._sampling, self._max_length = sampling, model.config.max_length
        self.going = {row: text[-self._max_length :] for row, text in enumerate(texts)}
        self._unread = set(self.going)  # The others have all but their last token in the cache.
        self._cache: Cache
        self._capacity = 0

        rows, vocabulary = self.programs.rows, model.config.vocabulary
        stops = [*stop] if isinstance(stop, Collection) else [stop]
        self._is_stop = np.isin(np.arange(vocabulary), [x for x in stops if x is not None])
        self._key_data = np.zeros((rows, 2), np.uint32)
        self._key_data[: len(texts)] = list(map(key_data, texts, seeds))
        self._seen = None
        if sampling.repetition_penalty != 1:
            self._seen = np.zeros((rows, vocabulary), bool)
            for row, text in enumerate(texts):
                self._seen[row, text] = True

    def make_room(self, wanted: int) -> int:
        """Brings the cache up to date, and says how many steps it has room for: one at least."""
        if full := [row for row, text in self.going.items() if len(text) > self._max_length]:
            is_full = np.isin(np.arange(self.programs.rows), full)
            self._cache = self.programs.emptied(self._cache, is_full)
            self._unread.update(full)
            for row in full:
                del self.going[row][: -max(self._max_length // 2, 1)]
        longest = max(map(len, self.going.values()))
        if longest > self._capacity:
            # Most answers end long before their limit, so only their start gets room in advance.
            capacity = capacity_for(longest + min(wanted, _LEAST_CAPACITY) - 1)
            old = self._cache if self._capacity else None
            self._capacity = min(capacity, self._max_length)
            self._cache = self.programs.resized(old, self._capacity)
        if self._unread:
            self._read()
        return self._capacity - longest + 1

    def write(self, first: int, steps: int) -> list[list[int]]:
        """Up to `steps` new tokens for each row. `first` counts the steps before these."""
        last = np.full(self.programs.rows, decoding.NO_TOKEN, np.int32)
        last[list(self.going)] = [text[-1] for text in self.going.values()]
        rows = Rows(last, self._key_data, self._seen)
        self._cache, result = self.programs.write(
            self._cache, rows, self._sampling, self._is_stop, first, steps
        )
        if ((made := np.asarray(result)) == decoding.NAN).any():
            raise UserError("the model's logits are NaN; use a policy with more range")
        pieces = [row[(row >= 0) & ~self._is_stop[row]].tolist() for row in made[: self._count]]
        self.going = {
            row: text + pieces[row] for row, text in self.going.items() if len(pieces[row]) == steps
        }
        if self._seen is not None:
            for row in self.going:
                self._seen[row, pieces[row]] = True
        return pieces

    def _read(self) -> None:
        """Puts all but the last token of each unread row into the cache, a chunk at a time."""
        longest = max(len(self.going[row]) - 1 for row in self._unread)
        width = self.programs.chunk_width(longest)
        for start in range(0, longest, width):
            tokens = np.zeros((self.programs.rows, width), np.int32)
            lengths = np.zeros(self.programs.rows, np.int32)
            for row in self._unread:
                chunk = self.going[row][start : min(start + width, len(self.going[row]) - 1)]
                tokens[row, : len(chunk)], lengths[row] = chunk, len(chunk)
            # We wait for each chunk, since Ctrl-C can't end a wait for a long queue of them.
            self._cache = jax.block_until_ready(self.programs.read(self._cache, tokens, lengths))
        self._unread.clear()


def _checked_prompts(model: Any, prompts: Sequence[Any]) -> list[list[int]]:
    if not isinstance(model, Decoder):
        raise UserError(f"a {type(model).__name__} writes no text; give generate a decoder")
    arrays, vocabulary = [np.asarray(prompt) for prompt in prompts], model.config.vocabulary
    for index, ids in enumerate(arrays):
        if not ids.size:
            raise UserError(f"prompt {index} is empty; give it a token to start from")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise UserError(
                f"prompts must be lists of token ids, as in [[5, 9], [7]], and prompt {index} "
                f"is {prompts[index]!r:.60}"
            )
        if wrong := [token for token in ids.tolist() if not 0 <= token < vocabulary]:
            raise UserError(
                f"prompt {index} has the id {wrong[0]}, and the model's ids are 0 to "
                f"{vocabulary - 1}; use the model's own tokenizer"
            )
    return [ids.tolist() for ids in arrays]
