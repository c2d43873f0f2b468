"""The named policies."""

from policies.errors import PolicyError, unknown
from policies.policy import Policy

_BF16 = Policy(param_dtype="bfloat16", compute_dtype="bfloat16")

PRESETS = {
    "fp32": Policy(),
    "mixed_bf16": Policy(compute_dtype="bfloat16"),
    "mixed_fp16": Policy(compute_dtype="float16", scaling="loss"),
    "bf16": _BF16,
    "bf16_fp32_moments": _BF16.replace(optimizer="fp32_moments"),
    "collage_light": _BF16.replace(optimizer="light"),
    "collage_plus": _BF16.replace(optimizer="plus"),
    "stochastic": _BF16.replace(optimizer="stochastic"),
    "collage_8bit": _BF16.replace(optimizer="8bit"),
}


def names() -> list[str]:
    """The presets' names."""
    return list(PRESETS)


def get(name: str) -> Policy:
    """The preset called `name`."""
    if not isinstance(name, str) or name not in PRESETS:
        raise PolicyError(unknown("preset", name, PRESETS))
    return PRESETS[name]
