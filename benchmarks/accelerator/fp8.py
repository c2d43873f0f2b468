"""The error of an fp8 weight gradient: from rounding its operands, and from summing them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import policies
from benchmarks.accelerator import parts
from benchmarks.accelerator.parts import Earlier, Figures, Part, Row, Sizes

TOKENS = 16_384
MOST_ERROR = 2.0**-8  # of the sum: no more than storing it in bfloat16 may cost
COMPARED = 256  # rows and columns of the gradient, since the host works them out in float64
# The result is float32, so that no later rounding hides the sum's error.
POLICY = policies.Policy(fp8=policies.Fp8(scaling="current"))


def rows(sizes: Sizes) -> list[Row]:
    """A sum that keeps growing loses the most to a narrow accumulator."""
    return [
        Row(label + suffix, functools.partial(measure, sizes, mean, bool(suffix)))
        for suffix in ("", ", cuBLAS")
        for label, mean in (("terms of mean 0", 0.0), ("terms mostly of one sign", 1.0))
    ]


def measure(sizes: Sizes, mean: float, cublas: bool, _: Earlier) -> Figures:
    if cublas and "NVIDIA" not in parts.device().device_kind:
        raise parts.UnsupportedError("needs an NVIDIA GPU")
    width, rng = sizes.fp8_width, np.random.default_rng(0)
    inputs, gradient = mean + rng.standard_normal((2, TOKENS, width), np.float32)
    rounded = (_rounded(inputs, jnp.float8_e4m3fn), _rounded(gradient, jnp.float8_e5m2))

    def weight_gradient(inputs: jax.Array, gradient: jax.Array) -> jax.Array:
        layer = POLICY.transform(lambda params, x: x @ params["kernel"])
        _, pullback = jax.vjp(lambda w: layer({"kernel": w}, inputs), jnp.ones((width, width)))
        return pullback(gradient)[0]

    lowered = jax.jit(weight_gradient).lower(inputs, gradient)
    program = lowered.compile({"xla_gpu_enable_triton_gemm": False} if cublas else None)

    def on_device(*operands: np.ndarray) -> np.ndarray:
        return np.asarray(program(*operands))[:COMPARED, :COMPARED]

    exact, of_rounded = _exact(inputs, gradient), _exact(*rounded)
    # The recipe's scales are powers of two, so it leaves rounded operands as they are.
    accumulation = parts.relative_error(on_device(*rounded), of_rounded)
    is_fp8 = any("dot_general" in x and "f8E5M2" in x for x in lowered.as_text().splitlines())
    return {
        "passed": is_fp8 and accumulation < MOST_ERROR,
        "quantization error": parts.relative_error(of_rounded, exact),
        "accumulation error": accumulation,
        "total error": parts.relative_error(on_device(inputs, gradient), exact),
        "note": "" if is_fp8 else "the matmul's operands aren't fp8",
    }


def _rounded(x: np.ndarray, dtype: Any) -> np.ndarray:
    scale = float(2 ** np.ceil(np.log2(np.abs(x).max() / float(jnp.finfo(dtype).max))))
    return (x / scale).astype(dtype).astype(np.float32) * scale


def _exact(inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    return inputs[:, :COMPARED].astype(np.float64).T @ gradient[:, :COMPARED].astype(np.float64)


PART = Part(f"An fp8 weight gradient over {TOKENS:,} tokens", rows, share=0.06, is_check=True)
