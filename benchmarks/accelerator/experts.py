"""Both passes of a layer of experts, against `lax.ragged_dot` and a dense layer of its active size.

The rows are sorted already, so the times leave out the router and the moving of tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import policies
from benchmarks.accelerator import parts
from benchmarks.accelerator.parts import Earlier, Figures, Part, Row, Sizes
from benchmarks.support import loads, timing

# Each has its preset, and a few times the error that its rounding alone gives.
FORMS = {
    "bf16": ("bf16", 0.02),
    "frozen NF4": ("collage_qlora", 0.02),
    "fp8": ("collage_fp8", 0.2),
    "int8": ("collage_int8", 0.06),
    "nvfp4": ("collage_nvfp4", 0.6),
}
COLUMNS = ("result error", "input's gradient error", "weights' gradient error")


def rows(sizes: Sizes) -> list[Row]:
    first, *others = sizes.expert_tokens
    cases = [("bf16", first, "balanced")]
    if not sizes.is_toy:
        cases += [(form, first, "skewed") for form in FORMS]
        cases += [("bf16", tokens, "balanced") for tokens in others]
    return [
        Row("{}, {:,} tokens, {}".format(*case), functools.partial(measure, sizes, *case))
        for case in cases
    ]


def measure(sizes: Sizes, form: str, tokens: int, load: str, earlier: Earlier) -> Figures:
    (experts, active, width, hidden), (preset, most_error) = sizes.experts, FORMS[form]
    policy, counts = policies.get(preset), loads.draw(load, tokens, experts, active)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    weights = {
        name: _normal(seed, experts, *shape) * shape[0] ** -0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }
    weights = policy.freeze(weights) if policy.frozen else weights
    x, direction = (_normal(seed, tokens * active, width) for seed in (3, 4))

    def compiled(layer: Callable[..., jax.Array], weights: Any) -> Any:
        both = functools.partial(_both, layer, not policy.frozen)
        return jax.jit(both).lower(weights, x, counts, direction).compile()

    ours = compiled(policy.transform(functools.partial(_mlp, policies.grouped_matmul)), weights)
    # Each row meets one expert's weights here too, so this has the active weights' arithmetic.
    shared = {name: _normal(5, *shape) for name, shape in shapes.items()}
    dense = compiled(functools.partial(_mlp, lambda x, kernel, _: x @ kernel), shared)
    programs = {"ours": (ours, weights), "dense": (dense, shared)}
    if not earlier:  # A GPU multiplies every row by every expert, which only the first row affords.
        ragged = compiled(functools.partial(_mlp, jax.lax.ragged_dot), weights)
        programs["ragged_dot"] = ragged, weights
    steps = {
        name: (lambda _, run=run, held=held: run(held, x, counts, direction), None)
        for name, (run, held) in programs.items()
    }
    seconds = timing.seconds_per_step(steps, sizes.rounds, 2)
    errors = _errors(ours(weights, x, counts, direction), weights, x, counts, direction)
    return {
        "passed": all(error < most_error for error in errors.values()),
        "kernel taken": any(name in ours.as_text() for name in ("mosaic_gpu", "tpu_custom_call")),
        "ms": 1000 * seconds["ours"],
        **{f"time over {name}": seconds["ours"] / seconds[name] for name in list(seconds)[1:]},
        **errors,
    }


def _normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def _mlp(matmul: Callable[..., jax.Array], weights: Any, x: jax.Array, counts: Any) -> jax.Array:
    gate, up = (matmul(x, weights[name], counts) for name in ("gate", "up"))
    return matmul(jax.nn.silu(gate) * up, weights["down"], counts)


def _both(
    layer: Callable[..., jax.Array], trains: bool, weights: Any, x: Any, counts: Any, direction: Any
) -> tuple[Any, ...]:
    """The result, the input's gradient, and if it `trains` the weights' gradient."""
    moving = (x, weights) if trains else (x,)
    result, pullback = jax.vjp(lambda x, weights=weights: layer(weights, x, counts), *moving)
    return result, *pullback(direction.astype(result.dtype))


def _errors(found: Any, weights: Any, x: Any, counts: np.ndarray, direction: Any) -> Figures:
    """The worst errors of the busiest expert and of the last one in use, against plain float32."""
    layer = functools.partial(_mlp, lambda x, kernel, _: jnp.dot(x, kernel, precision="highest"))
    reference, errors = jax.jit(functools.partial(_both, layer, len(found) > 2)), []
    for expert in (counts.argmax(), np.flatnonzero(counts)[-1]):
        own = slice(counts[:expert].sum(), counts[: expert + 1].sum())
        kernels = {name: jnp.float32(kernel[expert]) for name, kernel in weights.items()}
        expected = reference(kernels, jnp.float32(x[own]), None, direction[own])
        grads = [{name: grad[expert] for name, grad in each.items()} for each in found[2:]]
        ours = found[0][own], found[1][own], *grads
        errors.append(list(map(parts.relative_error, ours, expected)))
    return dict(zip(COLUMNS, np.max(errors, axis=0).tolist(), strict=False))


PART = Part("A layer of experts", rows, share=0.08, is_check=True)
