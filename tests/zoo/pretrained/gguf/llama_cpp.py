"""Runs llama.cpp's programs, from the folder that `LLAMA_BIN` names. `make test-llama` sets it."""

import json
import os
import re
import subprocess

import gguf
import numpy as np
import pytest

needed = pytest.mark.skipif("LLAMA_BIN" not in os.environ, reason="make test-llama runs these")
VARIED = (
    "In 1969, 12345678 people paid $3.50  or   42%.\n\n\n  1. It's what they'VE done, isn't it?\n"
    "def camelCase(x):\r\n\tif x >= 10:\n        return {'a': [1, 2]}  # see a/b.\n/usr\n"
    "Café, naïve Ångström, straße, ½ and ٣٤. Привет! नमस्ते दुनिया 你好，世界。こんにちは 안녕 "
    "🙂👍🏽 👨\u200d👩\u200d👧 and\xa0so on...   \n \n"
)


def run(program, *arguments):
    command = [f"{os.environ['LLAMA_BIN']}/llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    output, log = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    assert done.returncode == 0, log[-2000:]
    return output, log


def _on_text(program, model, text, *flags):
    (file := model.with_suffix(".txt")).write_bytes(text.encode())
    return run(program, "-m", model, "-f", file, "--no-escape", *flags)


def tokenize(model, text):
    return json.loads(_on_text("tokenize", model, text, "--ids")[0])


def logits(model, text):
    """The ids of `text`, and the logits after each. Keys and values stay in float32."""
    results = model.with_suffix(".results")
    exact = ["-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"]
    _on_text("results", model, text, "-t", 1, "--fit", "off", "-o", results, *exact)
    found = {each.name: np.array(each.data) for each in gguf.GGUFReader(results).tensors}
    return found["tokens"].ravel(), found["logits"].reshape(found["tokens"].size, -1)


def perplexity(model, text, length, rows):
    """That of the second halves of the text's first rows, each of `length` tokens."""
    sizes = ["-c", length, "-b", length, "--chunks", rows]
    found = _on_text("perplexity", model, text, "-t", 1, "--fit", "off", "--no-warmup", *sizes)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", "".join(found))[1])
