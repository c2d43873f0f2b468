"""`sample`: the text that it streams, and files of prompts."""

import json

import numpy as np
import pytest
import tokenizers as library

import zoo
from tests.zoo import publishing
from tests.zoo.data.chats import turns, write_tokenizer
from zoo import models, pretrained
from zoo.commands import main, options
from zoo.data import tokenizers
from zoo.models import generation, weights
from zoo.runtime import terminal

STOPS = [1, 3]  # the ends of a document and of a turn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that writes random bytes, among them control codes and parts of characters."""
    root = tmp_path_factory.mktemp("sample") / "model"
    write_tokenizer(root, "headers")
    config = models.ModelConfig(family="llama", layers=1, width=16, heads=2).completed(267, 128)
    shapes, rng = weights.shapes(config), np.random.default_rng(0)
    found = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    publishing.write(root, config, found, "float32", {"bos_token_id": 0, "eos_token_id": 1})
    return str(root)


def answers(folder, source, *flags):
    output = source.with_name("answers.jsonl")
    command = ["sample", f"--model={folder}", f"--input={source}", f"--output={output}", *flags]
    assert main([*command, "--tokens=6"]) == 0
    return [json.loads(line) for line in output.read_text().splitlines()]


def test_the_text_is_streamed_in_pieces_and_drives_no_terminal(folder, capsys, monkeypatch):
    pieces, write = [], terminal.write
    monkeypatch.setattr(generation, "_SECONDS", 0)
    monkeypatch.setattr(terminal, "write", lambda out, x: (pieces.append(x), write(out, x)))
    assert main(["sample", f"--model={folder}", "--prompt=[red]\té\x1b[2J", "--tokens=60"]) == 0
    tokenizer = pretrained.tokenizer(folder)
    prompt = tokenizer.encode_prompt("[red]\té\x1b[2J")
    (new,) = zoo.generate(zoo.from_pretrained(folder), [prompt], 60, stop=1)
    out = capsys.readouterr().out
    assert out == terminal.printable(tokenizer.decode(prompt + new)) + "\n"
    assert out.startswith("[red]\té\\x1b[2J") and len([*filter(None, pieces)]) > 10


def with_byte_fallback():
    words = ["</s>", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = library.Tokenizer(library.models.BPE({w: n for n, w in enumerate(words)}, []))
    inner.add_special_tokens(["</s>"])
    steps = library.decoders.Replace("▁", " "), library.decoders.ByteFallback()
    inner.decoder = library.decoders.Sequence([*steps, library.decoders.Fuse()])
    return tokenizers.Tokenizer("fallback", inner, {})


@pytest.mark.parametrize("kind", ["bytes", "byte level", "byte fallback"])
def test_no_later_token_changes_the_settled_text(kind, folder):
    """The tokens are those of whole characters and of broken ones, a letter and a special one."""
    if kind == "byte fallback":
        tokenizer = with_byte_fallback()
        accent, letter = [3 + byte for byte in "é".encode()], [1]
    else:
        tokenizer = tokenizers.load("bytes" if kind == "bytes" else folder)
        accent, letter = tokenizer.encode("é").tolist(), tokenizer.encode("a").tolist()
    parts = [accent, accent, accent[:1], accent[1:], letter, [tokenizer.end_of_document]]
    tokens = [t for n in np.random.default_rng(0).integers(0, 6, 200) for t in parts[n]] + letter
    whole = tokenizer.decode(tokens)
    assert all(whole.startswith(tokenizer.settled(tokens[:end])) for end in range(len(tokens)))
    assert tokenizer.settled(tokens) == whole and "é" in whole


def test_each_row_of_a_file_gets_the_text_that_it_gets_alone(folder, tmp_path, capsys):
    (source := tmp_path / "a.csv").write_text("Prompt\nthe one\n\nYes\nthe one\n")
    lines = answers(folder, source)
    assert "whose answer is null: 1" in capsys.readouterr().out
    assert [line["row"] for line in lines] == [1, 2, 3, 4] and lines[1]["answer"] is None
    for line, prompt in [(lines[0], "the one"), (lines[2], "Yes")]:
        assert main(["sample", f"--model={folder}", f"--prompt={prompt}", "--tokens=6"]) == 0
        assert capsys.readouterr().out == terminal.printable(prompt + line["answer"]) + "\n"
    assert lines[3]["answer"] != lines[0]["answer"]


@pytest.mark.slow
def test_conversations_are_answered_in_batches_on_all_devices(folder, tmp_path):
    rows = [
        {"prompt": "q", "completion": "not read", "label": 0},
        {"messages": turns("q", "a", "r", "not read")},
        {"instruction": "q", "input": "more", "system": "Own."},
        {"prompt": "q"},
    ]
    (source := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    texts = [
        "system\nGiven.<|end|>\n<|turn|>user\nq",
        "system\nGiven.<|end|>\n<|turn|>user\nq<|end|>\n<|turn|>assistant\na<|end|>\n<|turn|>user\nr",
        "system\nOwn.<|end|>\n<|turn|>user\nq\n\nmore",
        "system\nGiven.<|end|>\n<|turn|>user\nq",
    ]
    tokenizer = pretrained.tokenizer(folder)
    prompts = [tokenizer.encode(f"<|turn|>{text}<|end|>\n<|turn|>assistant\n") for text in texts]
    expected = zoo.generate(zoo.from_pretrained(folder), prompts, 6, 0.1, stop=STOPS)
    flags = "--chat", "--system=Given.", "--batch_size=1", "--temperature=0.1"
    assert answers(folder, source, *flags) == [
        {"row": number, "answer": tokenizer.decode(new), "cut": len(new) == 6}
        for number, new in enumerate(expected, 1)
    ]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"query": "q"}, [], "line 2: no prompt (messages, conversations, prompt"),
        ({"prompt": "q"}, ["--config.data.text_field=query"], "line 1: no prompt (query)"),
        ({"prompt": {"a": 1}}, [], "line 2: the user's turn is dict"),
        ({"messages": turns("q", "a", "r")}, [], "line 2 is a conversation"),
        ({"messages": turns("q")}, [], "line 2 is a conversation"),
        ({"messages": []}, ["--chat"], "line 2: the conversation has no user's turn"),
        ({"prompt": "q"}, ["--prompt=q"], "give only one"),
        ({"prompt": "q"}, ["--output=model/config.json"], "holds no answers"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_loads(
    row, flags, message, folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr(options, "trained_model")
    monkeypatch.chdir(f"{folder}/..")
    (source := tmp_path / "a.jsonl").write_text(f'{{"prompt": "fine"}}\n{json.dumps(row)}\n')
    files = f"--input={source}", f"--output={tmp_path}/out.jsonl"
    assert main(["sample", f"--model={folder}", *files, *flags]) == 1
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]
