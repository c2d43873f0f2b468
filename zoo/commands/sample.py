"""Continues a prompt with a GPT or a LLaMA."""

import math

from zoo import pretrained
from zoo.commands import flag, options
from zoo.errors import UserError
from zoo.models import Decoder, sampling
from zoo.pretrained import origins
from zoo.runtime import terminal

FLAGS = [
    *options.MODEL,
    *options.POLICY,
    flag.string("prompt", "", "The text to continue."),
    flag.integer("tokens", 100, "The most to add.", 1),
    flag.number("temperature", 0.8, "0 takes the likeliest token.", 0),
    flag.integer("top_k", 0, "Draw among the k likeliest; 0: all.", 0),
    flag.integer("seed", 0, "For the draws.", 0, 2**31 - 1),
]


def run(values: flag.Values, overrides: flag.Overrides) -> None:
    name = options.model_name(values)
    options.check_overrides(overrides)
    if not math.isfinite(values.temperature):
        raise UserError(f"--temperature={values.temperature} must be a finite number")
    if any("\ud800" <= char <= "\udfff" for char in values.prompt):
        raise UserError("--prompt isn't UTF-8 text; set the terminal's encoding to UTF-8")
    trained = origins.read(name).run
    if trained.model.is_encoder:
        raise UserError(f"{name} is a {trained.model.family}, which writes no text; use evaluate")
    tokenizer = pretrained.tokenizer(name, values.tokenizer)
    model = pretrained.from_pretrained(name, values.policy or trained.policy)
    assert isinstance(model, Decoder)
    prompt = tokenizer.encode_prompt(values.prompt)
    tokens = sampling.generate(
        model,
        prompt,
        values.tokens,
        values.seed,
        values.temperature,
        top_k=values.top_k,
        stop=tokenizer.end_of_document,
    )
    # Decoded together, since a token's spelling can depend on the one before it.
    terminal.say(terminal.console(), tokenizer.decode(prompt + tokens))
