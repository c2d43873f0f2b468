"""Both passes of an MLP in each narrow recipe: their time and gradients, against bfloat16's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.accelerator import parts
from benchmarks.accelerator.parts import Earlier, Figures, Part, Row, Sizes
from benchmarks.support import flags, timing

REFERENCE = "bf16"
# Each preset or recipe, with two or three times the error that rounding alone gives. The last two
# show what the rotation and the scales by row cost.
MOST_ERROR = {
    "collage_int8": 0.05,
    "collage_fp8": 0.15,
    "collage_nvfp4": 0.45,
    "int8": 0.05,
    "current": 0.15,
}
COMPARED = 256  # rows of each gradient


def rows(sizes: Sizes) -> list[Row]:
    return [Row(preset, functools.partial(measure, sizes, preset)) for preset in MOST_ERROR]


def measure(sizes: Sizes, preset: str, _: Earlier) -> Figures:
    tokens, width, hidden = sizes.mlp
    shapes = [(width, hidden), (hidden, width), (tokens, width), (tokens, width)]
    up, down, x, direction = (
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
        for seed, shape in enumerate(shapes)
    )
    inputs = {"up": up * width**-0.5, "down": down * hidden**-0.5}, x, direction
    programs = {name: jax.jit(functools.partial(_both, name)) for name in (REFERENCE, preset)}
    expected, found = (
        jax.tree.map(lambda array: array[:COMPARED], program(*inputs))
        for program in programs.values()
    )
    steps = {name: (lambda _, run=run: run(*inputs), None) for name, run in programs.items()}
    seconds = timing.seconds_per_step(steps, sizes.rounds, 2)
    labels = ("result error", "weights' gradient error", "input's gradient error")
    errors = dict(zip(labels, map(parts.relative_error, found, expected), strict=True))
    return {
        "passed": all(error < MOST_ERROR[preset] for error in errors.values()),
        "ms": 1000 * seconds[preset],
        "time over bf16": seconds[preset] / seconds[REFERENCE],
        **errors,
    }


def _both(preset: str, weights: Any, x: jax.Array, direction: jax.Array) -> tuple[Any, ...]:
    mlp = flags.policy_for(preset).transform(lambda w, x: jax.nn.gelu(x @ w["up"]) @ w["down"])
    result, pullback = jax.vjp(mlp, weights, x)
    return result, *pullback(direction.astype(result.dtype))


PART = Part("An MLP's matmuls in 8 and 4 bits", rows, share=0.08, leading=3, is_check=True)
