"""Error-free arithmetic on pairs of narrow floats (multi-component floats).

A pair `(high, low)` means `high + low`. Its two components, or words, have one dtype: bfloat16,
float16, float8_e4m3fn or float8_e5m2. Every operation is rounded to that dtype, on any compiler.
Results are exact where stated, unless something overflows or a product's error underflows.

Examples:
  >>> import jax.numpy as jnp
  >>> from policies import mcf
  >>> [float(word) for word in mcf.two_sum(jnp.bfloat16(1), jnp.bfloat16(2**-10))]
  [1.0, 0.0009765625]

Yu et al., "Collage: Light-Weight Low-Precision Strategy for LLM Training", arXiv 2405.03637.
"""

from policies.numerics.pairs import *  # noqa: F403
from policies.numerics.pairs import __all__  # noqa: F401
