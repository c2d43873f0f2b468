"""How a tokenizer treats text before it merges, in llama.cpp's terms.

A GGUF file can't describe that. It can only name one of the ways that llama.cpp has built in.
"""

from collections.abc import Iterator, Mapping
from typing import Any

SPACE = "\u2581"  # SentencePiece writes a space as this.

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS + r"[\r\n]*", _BLANKS)
_QWEN2 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _MARKS + r"[\r\n]*", _BLANKS)
_QWEN3_5 = _any_of(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS
)
_TEKKEN = _any_of(*_CASED, _DIGIT, _MARKS + r"[\r\n/]*", _BLANKS)
_O200K = _any_of(
    *(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _MARKS + r"[\r\n/]*", _BLANKS
)
# llama.cpp's name, by the patterns that cut a text in turn and by the model's `ignore_merges`.
_NAMES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN3_5,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    ((_O200K,), False): "gpt-4o",
    ((_O200K,), True): "gpt-4o",  # llama.cpp has no other name for it, and always merges.
}

SPLIT_AT_MARKS = ("tekken", "gpt-4o")  # llama.cpp's forms of these patterns lack `\p{M}`.


class NoEqualError(Exception):
    """llama.cpp has nothing like some part of a tokenizer. The message names that part."""


def steps(definition: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The normalizers of a `tokenizer.json`, and then its pre-tokenizers."""

    def flat(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
        if step and step["type"] == "Sequence":
            for inner in step.get("normalizers") or step.get("pretokenizers") or ():
                yield from flat(inner)
        elif step:
            yield step

    return [*flat(definition["normalizer"]), *flat(definition["pre_tokenizer"])]


def byte_level_name(steps: list[dict[str, Any]], ignores_merges: bool) -> str:
    """The value of `tokenizer.ggml.pre` for a byte-level BPE."""
    patterns: list[str] = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                if step["use_regex"]:
                    patterns.append(_GPT2)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}} if _keeps_matches(step):
                patterns.append(pattern)
            case _:
                raise NoEqualError(f"step {step}")
    if not steps or steps[-1]["type"] != "ByteLevel":
        raise NoEqualError("BPE with neither ByteLevel nor byte_fallback")
    if not (name := _NAMES.get((tuple(patterns), ignores_merges))):
        raise NoEqualError(f"pre-tokenizer {patterns} with ignore_merges={ignores_merges}")
    return name


def _keeps_matches(split: Mapping[str, Any]) -> bool:
    """Whether each match is a word. Our patterns match all text, so none is lost with the rest."""
    if split["pattern"]["Regex"] == _DIGIT or not split["invert"]:
        return bool(split["behavior"] == "Isolated")
    return split["behavior"] in ("Isolated", "Removed")


def space_scheme(steps: list[dict[str, Any]]) -> str:
    """Where a tokenizer in SentencePiece's style adds a space, in the texts between special tokens.

    It is `never`, or `each` for before each text. `always` spares a text that starts with a space,
    and `first` also spares any that follows a special token.
    """
    scheme, escapes = "never", False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                scheme = "each"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                escapes = True
            case {"type": "Split", "pattern": {"String": " "}} if escapes:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": "\u2581", "split": False} if len(steps) == 1:
                scheme, escapes = step["prepend_scheme"], True
            case _:
                raise NoEqualError(f"step {step}")
    if not escapes:
        raise NoEqualError(f"byte_fallback with spaces that don't become {SPACE}")
    return scheme
