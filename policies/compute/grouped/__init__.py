"""The grouped matmul of a mixture of experts: one primitive, and the ways to compute it."""

from policies.compute.grouped.primitive import (
    PRIMITIVE,
    adopted,
    bind,
    grouped_matmul,
    product,
    widens_kernels,
)
