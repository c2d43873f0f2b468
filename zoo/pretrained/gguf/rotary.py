"""The rotary settings of a GGUF file.

Keys can state linear scaling, and YaRN with its usual ramp. Some of llama.cpp's models also divide
each frequency by an element of a tensor, which can state any scaling.
"""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from zoo.models import ModelConfig
from zoo.models.layers import rotary

_STILL = 1e30  # A frequency that is divided by this never turns its features.


def settings(config: ModelConfig, divides: bool) -> dict[str, Any]:
    """The keys. `divides` says whether llama.cpp takes `divisors` for this model."""
    if config.positions != "rotary":
        return {}
    found = {"rope_dimension_count": config.rotary_width, "rope_freq_base": config.rotary_base}
    if config.rotary_scaling == "none":
        return found
    if divides and config.rotary_scaling != "linear":
        return found | {"rope_scaling_attn_factors": rotary.scaled_magnitude(config)}
    if config.rotary_scaling not in ("linear", "yarn"):
        problem = f"can't be exported to GGUF, since llama.cpp's {config.family} lacks it"
        raise config.error("rotary_scaling", f"{problem}; export a folder")
    is_yarn = config.rotary_scaling == "yarn"
    return {
        **found,
        "rope_scaling_type": gguf.RopeScalingType(config.rotary_scaling),
        "rope_scaling_factor": config.rotary_factor,
        "rope_scaling_orig_ctx_len": config.rotary_original_length if is_yarn else None,
    }


def divisors(config: ModelConfig, divides: bool) -> NDArray[np.float32] | None:
    """What the global layers' frequencies are divided by; None if the file needs no such tensor."""
    if not divides:
        return None
    width = config.global_head_dim or config.rotary_width
    if config.rotary_scaling in ("none", "linear"):
        # llama.cpp insists on the tensor for Gemma 4, whose local layers have their own base.
        is_required = "local_rotary_base" in config.traits.options
        return np.ones(width // 2, np.float32) if is_required else None
    plain = rotary.geometric(config.rotary_base, width)
    scaled = np.maximum(rotary.scaled_frequencies(config, width), plain / _STILL)
    return (plain / scaled).astype(np.float32)
