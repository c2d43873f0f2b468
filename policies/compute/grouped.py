"""The grouped matmul of a mixture of experts."""

import jax


def grouped_matmul(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    """Multiplies each group of consecutive rows by its own kernel, as `jax.lax.ragged_dot` does.

    Args:
      rows: `[m, k]`, sorted by group.
      kernels: `[groups, k, n]`.
      sizes: `[groups]`, the number of rows in each group.

    Returns:
      `[m, n]`. Rows past `sizes.sum()` give zeros.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> kernels = jnp.array([[[2.0]], [[3.0]]])
      >>> policies.grouped_matmul(jnp.ones((4, 1)), kernels, jnp.array([1, 2])).ravel().tolist()
      [2.0, 3.0, 3.0, 0.0]
    """
    return jax.lax.ragged_dot(rows, kernels, sizes)
