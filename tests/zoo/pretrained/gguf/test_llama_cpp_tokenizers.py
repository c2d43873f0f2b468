"""llama.cpp gives a file's text the ids that `transformers` gives it."""

import json
import unicodedata

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from tests.zoo.pretrained.gguf import llama_cpp, tiny
from zoo.data import tokenizers as ours

pytestmark = llama_cpp.needed
transformers = pytest.importorskip("transformers")

_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
)
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
TEXT = llama_cpp.VARIED + "<s>Two</s></s> more\n<think>words"


def learned(text, first):
    """The tokens and merges of a BPE that knows no words. So any other split gives other ids."""
    inner = tokenizers.Tokenizer(models.BPE())
    pieces = [text[start : start + 9] for start in range(len(text))]
    inner.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=700, show_progress=False))
    model = json.loads(inner.to_str())["model"]
    tokens = dict.fromkeys([*SPECIAL.values(), *first, *model["vocab"]])
    return {token: n for n, token in enumerate(tokens)}, list(map(tuple, model["merges"]))


def byte_level():
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = as_letters.pre_tokenize_str(llama_cpp.VARIED)[0][0]
    return learned(text, sorted(as_letters.alphabet()))


def sentencepiece():
    """It lacks some of the text's characters, which fall back to bytes."""
    text = "".join(x for x in llama_cpp.VARIED if unicodedata.category(x) not in ("So", "Lo"))
    return learned(text.replace(" ", "▁"), [f"<0x{byte:02X}>" for byte in range(256)])


def of_class(name, parts, **settings):
    vocab, merges = parts()
    return getattr(transformers, name)(vocab=vocab, merges=merges, **SPECIAL, **settings)


def of_steps(model, normalizer=None, pre_tokenizer=None):
    inner = tokenizers.Tokenizer(model)
    inner.normalizer, inner.pre_tokenizer = normalizer, pre_tokenizer
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **SPECIAL)


def split_by(step, *, use_regex=False, ignore_merges=False):
    if isinstance(step, str):
        step = pre_tokenizers.Split(Regex(step), "isolated")
    steps = [step, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)]
    model = models.BPE(*byte_level(), ignore_merges=ignore_merges)
    return of_steps(model, pre_tokenizer=pre_tokenizers.Sequence(steps))


def llama2():
    steps = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return of_steps(models.BPE(*sentencepiece(), byte_fallback=True), steps)


KINDS = {
    "gpt2": lambda: of_class("GPT2Tokenizer", byte_level),
    "pythia": lambda: of_class("GPTNeoXTokenizer", byte_level),
    "qwen2": lambda: of_class("Qwen2Tokenizer", byte_level),
    "qwen3_5": lambda: of_class("Qwen3_5Tokenizer", byte_level),
    "digits": lambda: split_by(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "llama3": lambda: split_by(LLAMA3, ignore_merges=True),
    "granite4": lambda: split_by(pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True)),
    "tekken": lambda: split_by(TEKKEN, ignore_merges=True),
    "gpt_oss": lambda: split_by(O200K),
    "llama2": llama2,
    "gemma": lambda: of_class("GemmaTokenizer", sentencepiece, add_bos_token=True),
}


def exported(theirs, folder):
    theirs.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    theirs.save_pretrained(folder)
    tokenizer = ours.load(str(folder))
    config = tiny.config_of("llama3", layers=1, vocabulary=tokenizer.vocabulary + 3)
    path = tiny.write(folder / "model.gguf", tiny.served_model(config), tokenizer=tokenizer)
    return transformers.AutoTokenizer.from_pretrained(folder), path


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_gives_the_ids_of_transformers(kind, tmp_path, capsys):
    theirs, path = exported(KINDS[kind](), tmp_path)
    # These two patterns keep a combining mark in its word, and llama.cpp's forms of them don't.
    dropped = ("Mn", "Mc") if kind in ("tekken", "gpt_oss") else ()
    text = "".join(x for x in TEXT if unicodedata.category(x) not in dropped)
    assert llama_cpp.tokenize(path, text) == theirs.encode(text)
    said, decomposed = capsys.readouterr().err, unicodedata.normalize("NFD", "né")
    assert ("combining marks" in said) == bool(dropped)
    assert ("NFC" in said) == (theirs.encode(decomposed) == theirs.encode("né"))


@pytest.mark.parametrize(
    ("legacy", "turn"),
    [(False, "[INST] {} [/INST]"), (True, "[INST] {} [/INST]"), (True, " [INST] {} [/INST]")],
)
def test_a_space_is_added_where_the_chat_template_has_it(legacy, turn, tmp_path, capsys):
    """Mistral's and Llama 2's tokenizers add a space only to some texts, which llama.cpp can't."""
    template = "{% for m in messages %}<s>" + turn.format("{{ m.content }}") + "</s>{% endfor %}"
    made = of_class("LlamaTokenizer", sentencepiece, legacy=legacy, chat_template=template)
    theirs, path = exported(made, tmp_path)
    chat = theirs.apply_chat_template([{"role": "user", "content": TEXT[:99]}] * 2, tokenize=False)
    assert llama_cpp.tokenize(path, chat) == theirs.encode(chat)
    assert "space" in capsys.readouterr().err


def test_a_model_without_a_template_gets_the_space_before_a_prompt(tmp_path):
    theirs, path = exported(of_class("LlamaTokenizer", sentencepiece), tmp_path)
    assert llama_cpp.tokenize(path, llama_cpp.VARIED) == theirs.encode(llama_cpp.VARIED)


def test_our_bytes_are_their_own_ids(tmp_path):
    config = tiny.config_of("llama3", layers=1)
    path = tiny.write(tmp_path / "bytes.gguf", tiny.served_model(config))
    text = llama_cpp.VARIED + "▁"
    assert llama_cpp.tokenize(path, f"{text}</s>") == [*text.encode(), 255]
