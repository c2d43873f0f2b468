"""Scale propagation: each tensor is narrow data and a power-of-two scale.

Examples:
  >>> import jax.numpy as jnp
  >>> from policies.scaling import as_scaled, scalify, unscale
  >>> x = as_scaled(jnp.full((4, 4), 2.0**-20), "float16")
  >>> y = scalify(lambda x: x @ x)(x)
  >>> y.dtype.name, float(unscale(y)[0, 0]) == 2.0**-38
  ('float16', True)

Balança et al., "Scalify: scale propagation for efficient low-precision LLM training",
arXiv 2407.17353.
"""

from policies.numerics import ScaledArray, unscale
from policies.numerics.scaled_array import as_scaled
from policies.scaling.hints import cast, get_data_scale, get_scale, rescale, set_scale
from policies.scaling.hooks import activation, custom_scale, normalization
from policies.scaling.rules import coverage
from policies.scaling.transform import scalify

__all__ = [
    "ScaledArray",
    "activation",
    "as_scaled",
    "cast",
    "coverage",
    "custom_scale",
    "get_data_scale",
    "get_scale",
    "normalization",
    "rescale",
    "scalify",
    "set_scale",
    "unscale",
]
