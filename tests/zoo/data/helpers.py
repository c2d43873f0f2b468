import numpy as np
import tokenizers

from zoo import data


def load(source, length=4, model=None, **keys):
    return data.load(data.DataConfig(source=str(source), **keys), length, model)


def ids(examples):
    return examples.tokens.read(0, len(examples.tokens))


def documents(examples):
    """The texts in a stream of bytes."""
    return [part.decode() for part in ids(examples).astype(np.uint8).tobytes().split(b"\xff")[:-1]]


def write_tokenizer(folder, words):
    """A tokenizer whose ids are the places of `words`."""
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)
