"""The `tokenizers.Tokenizer` for a template's text, set up as `transformers` 5 sets it up."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, normalizers, pre_tokenizers

from zoo.data.tokenizers import Tokenizer, spelling

# One of Unicode's noncharacters. Inside a special token's spelling, it makes that ordinary text.
JOINT = "\ufdd1"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def of(tokenizer: Tokenizer) -> Any:
    """Even with `split_special_tokens`, it finds each special token that has no `JOINT`."""
    inner = tokenizer.backend()
    _split_by_class(inner, tokenizer.settings)
    _add_named_tokens(inner, tokenizer)
    if tokenizer.splits_special_tokens:
        _drop_joints(inner)
    return inner


def _split_by_class(inner: Any, settings: Mapping[str, Any]) -> None:
    """Two classes split text in their own way, whatever `tokenizer.json` says.

    That shows in SmolLM2's white space before a digit, and in Llama 2's after a special token.
    """
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    adds_space = settings.get("add_prefix_space")
    is_sentencepiece = getattr(inner.model, "byte_fallback", False)
    if name == "GPT2Tokenizer":
        inner.normalizer = None
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space))
    elif name == "LlamaTokenizer" and is_sentencepiece and settings.get("model_type") != "mistral":
        where = "never" if adds_space is False else "always" if settings.get("legacy") else "first"
        inner.normalizer = None
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=where, split=False)


def _add_named_tokens(inner: Any, tokenizer: Tokenizer) -> None:
    """Has it find each token of its vocabulary that the settings name, with the flags they give."""
    settings = tokenizer.settings
    described = settings.get("added_tokens_decoder")
    for token in described.values() if isinstance(described, dict) else ():
        if isinstance(token, dict) and inner.token_to_id(spelling(token)) is not None:
            flags = {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
            inner.add_tokens([AddedToken(spelling(token), **flags)])
    lists = (settings.get(f"{kind}_special_tokens") for kind in ("additional", "extra"))
    listed = [spelling(each) for found in lists if isinstance(found, list) for each in found]
    added = {token.content for token in inner.get_added_tokens_decoder().values()}
    others = {*tokenizer.special_tokens.values(), *listed} - added
    inner.add_special_tokens(sorted(x for x in others if inner.token_to_id(x) is not None))


def _drop_joints(inner: Any) -> None:
    """Has it drop the joints, but only once it has found the special tokens."""
    inner.add_special_tokens(
        [
            AddedToken(x.content, lstrip=x.lstrip, rstrip=x.rstrip, normalized=False, special=True)
            for x in inner.get_added_tokens_decoder().values()
            if x.special
        ]
    )
    steps = [normalizers.Replace(JOINT, ""), inner.normalizer]
    inner.normalizer = normalizers.Sequence([step for step in steps if step is not None])
