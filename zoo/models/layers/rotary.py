"""Rotary positions: their frequencies, scaled for long contexts or not, and the rotation."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from zoo.models.config import ModelConfig


def rotated(
    config: ModelConfig, sliding: jax.Array | bool, x: jax.Array, positions: jax.Array
) -> jax.Array:
    """Queries or keys, rotated as in a local (`sliding`) or a global layer. See `rotate`."""
    width = config.rotary_width
    frequencies, magnitude = scaled_frequencies(config, width), scaled_magnitude(config)
    if sliding is False or "local_rotary_base" not in config.traits.options:
        return rotate(x, positions, jnp.asarray(frequencies, jnp.float32), magnitude)
    local = geometric(config.local_base, width)  # Short spans need no scaling.
    index = jnp.asarray(sliding, jnp.int32)
    both = jnp.asarray(np.stack([frequencies, local]), jnp.float32)
    magnitudes = None if magnitude is None else jnp.array([magnitude, 1])[index]
    return rotate(x, positions, both[index], magnitudes)


def geometric(base: float, width: int) -> np.ndarray:
    """Radians per position for each pair of features, before any scaling."""
    return np.array([base ** (-i / (width // 2)) for i in range(width // 2)])


def rotate(
    x: jax.Array,
    positions: jax.Array,
    frequencies: jax.Array,
    magnitude: jax.Array | float | None = None,
) -> jax.Array:
    """Rotates two features of each head for each frequency, and multiplies those by `magnitude`.

    `x` is [batch, length, heads, head width], and `positions` [length] or [batch, length].
    """
    angles = positions.astype(jnp.float32)[..., None, None] * frequencies
    cos, sin, half = jnp.cos(angles), jnp.sin(angles), len(frequencies)
    if magnitude is not None:
        cos, sin = cos * magnitude, sin * magnitude
    first, second, *rest = jnp.split(x, [n for n in (half, 2 * half) if n < x.shape[-1]], axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], -1)
    return turned.astype(x.dtype)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """How much YaRN (arXiv 2309.00071) enlarges queries and keys, for texts `factor` as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def scaled_magnitude(config: ModelConfig) -> float | None:
    """What a global layer multiplies its rotated features by; None if it leaves them alone."""
    if config.rotary_scaling != "yarn":
        return None
    return config.yarn_attention_factor or yarn_magnitude(config.rotary_factor)


def scaled_frequencies(config: ModelConfig, width: int) -> np.ndarray:
    """As `geometric`, for a global layer under `model.rotary_scaling`."""
    frequencies = geometric(config.rotary_base, width)
    slowed, pairs = frequencies / config.rotary_factor, np.arange(width // 2)
    # Llama 3 and YaRN slow only the pairs that made few turns over the first training's length.
    turns = config.rotary_original_length * frequencies / (2 * np.pi)
    if config.rotary_scaling == "llama3":
        kept = np.interp(turns, [config.rotary_low_turns, config.rotary_high_turns], [0, 1])
    elif config.rotary_scaling == "yarn":
        first, last = _yarn_ramp(config, width)
        kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    elif config.rotary_scaling == "proportional":
        return np.where(pairs < config.rotary_fraction * width // 2, slowed, 0)
    else:
        return slowed
    return np.asarray(kept * frequencies + (1 - kept) * slowed)


def _yarn_ramp(config: ModelConfig, width: int) -> tuple[float, float]:
    """The places among the pairs where YaRN starts to slow them, and where it does so in full."""

    def pair_with(turns: float) -> float:
        wavelength = config.rotary_original_length / turns
        return width / 2 * math.log(wavelength / (2 * math.pi), config.rotary_base)

    first, last = pair_with(config.yarn_beta_fast), pair_with(config.yarn_beta_slow)
    if config.yarn_truncate:
        first, last = math.floor(first), math.ceil(last)
    # The upper bound counts features and not pairs, as it did when the models were trained.
    return max(first, 0), min(last, width - 1)
