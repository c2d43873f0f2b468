"""A small byte-level tokenizer, and chat templates in the styles that published models have."""

import json

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|call|>"]
TEMPLATES = {
    # A header and an end token around each turn, and a system prompt of its own.
    "headers": """\
{% if messages[0].role != 'system' %}<|turn|>system
Be brief.<|end|>
{% endif %}
{% for m in messages %}
<|turn|>{{ m.role }}
{{ m.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}""",
    # No header for the assistant, a space before its end, and roles that must alternate.
    "brackets": """\
{% for m in messages if m.role != 'system' %}
  {% if (m.role == 'user') != (loop.index0 is even) %}
    {{ raise_exception('roles must alternate') }}
  {% endif %}
  {% if m.role == 'user' %}{{ bos_token }}[Q] {{ m.content.strip() }} [A]{% continue %}{% endif %}
  {% generation %} {{ m.content.strip() }} {{ eos_token }}{% endgeneration %}
{% endfor %}""",
    # Reasoning shows in the last turn alone, so no shorter chat is a prefix. Calls end otherwise.
    "thinking": """\
{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{% set thought, _, said = m.content.rpartition('</think>') if m.content else ['', '', ''] %}
<|turn|>{{ m.role }}
{% if m.role == 'assistant' and loop.last %}<think>{{ thought[7:] }}</think>{% endif %}
{{ said | trim -}}
{% if m.tool_calls %}{{ m.tool_calls | tojson }}<|call|>{% else %}<|end|>{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}""",
}


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def write_chats(path, records):
    rows = ({"messages": each} if isinstance(each, list) else each for each in records)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_tokenizer(folder, template=None, **settings):
    """It has a token for each byte and a few longer ones, and starts every text with `<s>`."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ"), ("Ġ", "Y"), ("e", "s")]
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([tokenizers.AddedToken(x, normalized=True) for x in SPECIAL])
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    inner.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": "<s>",
        "eos_token": {"content": "</s>", "__type": "AddedToken"},
    } | settings
    settings |= {"chat_template": TEMPLATES.get(template, template)} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def spelled(folder, ids):
    inner = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    return inner.decode(list(map(int, ids)), skip_special_tokens=False)
