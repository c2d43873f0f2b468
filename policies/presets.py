"""The presets: policies that have names."""

from policies.policy import Policy
from policies.spec import Fp8
from policies.spec.base import PRESETS

_BF16 = Policy(param_dtype="bfloat16", compute_dtype="bfloat16")
_SCALED_FP16 = Policy(
    param_dtype="float16", compute_dtype="float16", optimizer="scaled", scaling="propagate"
)
_SCALED_FP8 = _SCALED_FP16.replace(
    fp8=Fp8(scaling="propagate", attention=False), gradient_dtype="float8_e5m2"
)
_PLUS = _BF16.replace(optimizer="plus")

PRESETS |= {
    "fp32": Policy(),
    "mixed_bf16": Policy(compute_dtype="bfloat16"),
    "mixed_fp16": Policy(compute_dtype="float16", scaling="loss"),
    "bf16": _BF16,
    "bf16_fp32_moments": _BF16.replace(optimizer="fp32_moments"),
    "collage_light": _BF16.replace(optimizer="light"),
    "collage_plus": _PLUS,
    "stochastic": _BF16.replace(optimizer="stochastic"),
    "collage_8bit": _BF16.replace(optimizer="8bit"),
    "collage_6byte": _BF16.replace(optimizer="6byte", accumulation_dtype="bfloat16"),
    "collage_5byte": _BF16.replace(optimizer="5byte", accumulation_dtype="bfloat16"),
    "collage_qlora": _PLUS.replace(frozen="nf4"),
    "collage_fp8": _PLUS.replace(fp8=Fp8(scaling="rowwise", attention=False, head=False)),
    "collage_int8": _PLUS.replace(fp8=Fp8(scaling="int8_rotated", attention=False)),
    "collage_nvfp4": _PLUS.replace(
        fp8=Fp8(scaling="nvfp4", attention=False, head=False, wide_layers=15)
    ),
    "scalify_fp16": Policy(compute_dtype="float16", scaling="propagate", gradient_dtype="float16"),
    "scalify_fp16_master": _SCALED_FP16,
    "scalify_fp8": _SCALED_FP8,
    "scalify_fp8_state": _SCALED_FP8.replace(optimizer="scaled_state"),
    "collage_scalify": _SCALED_FP8.replace(
        optimizer="scaled_pair", fp8=Fp8(scaling="propagate", attention=False, head=False)
    ),
}


def names() -> list[str]:
    """Lists the presets.

    Returns:
      The names that `get` takes.

    Examples:
      >>> import policies
      >>> policies.names()[:2]
      ['fp32', 'mixed_bf16']
    """
    return list(PRESETS)


def get(name: str) -> Policy:
    """Looks up a preset.

    Args:
      name: one of `policies.names()`.

    Returns:
      The preset's `Policy`.

    Examples:
      >>> import policies
      >>> policies.get("collage_plus").param_dtype
      'bfloat16'
    """
    return PRESETS.find(name)
